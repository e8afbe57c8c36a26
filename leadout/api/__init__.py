"""The HTTP protocols. Nothing here needs Ray."""
