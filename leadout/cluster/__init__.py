"""Starting or joining Ray, and running the application on it."""
