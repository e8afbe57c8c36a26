"""The HTTP API. Nothing here needs Ray.

An adapter in `protocols/` turns a body into a `GenerationRequest`. A `Generation` runs that on a `Backend`,
and yields ordered reply events, which the adapter's writer turns into its protocol's response.
"""
