"""Proves the GPU path as far as this machine can, with no Ray, network or checkpoint."""
