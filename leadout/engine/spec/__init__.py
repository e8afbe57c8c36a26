"""Speculative decoding: one proposer for each method."""
