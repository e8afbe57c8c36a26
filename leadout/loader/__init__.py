"""Finds a checkpoint's files and reads its weights."""
