"""Trains a drafter on a file of prompts. `job.py` is the place to start reading."""
