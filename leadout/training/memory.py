"""Gives back the memory of a model that has been dropped."""

import gc

import torch

from leadout.machine import return_freed_memory


def free_memory() -> None:
    """Release the model of one phase, before the next loads its own."""
    gc.collect()
    torch.cuda.empty_cache()
    return_freed_memory()
