"""Starts or joins a Ray cluster, places the deployments on it, and renders files that launch one."""
