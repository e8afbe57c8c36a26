"""Shards and tensor-parallel groups."""
