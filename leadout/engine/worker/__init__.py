"""Runs a model on its device."""
