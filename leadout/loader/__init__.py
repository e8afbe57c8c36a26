"""Finds a checkpoint's files, checks them against what a model needs, and loads its weights."""
