"""Carries HTTP requests from Serve's proxy to a Router over one link, in place of an actor call for each.

That call costs several milliseconds of CPU, even to refuse a request, and a millisecond for each chunk.
Nothing here needs Ray. `cluster/proxy.py` puts it into the proxy.
"""
