"""Measurements that need no served model."""
