"""The commands that measure and inspect a server."""
