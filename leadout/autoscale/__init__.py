"""Replica counts as functions of load.

Serve pickles this package by value and runs it in its controller, so it must not import torch or block.
"""

from leadout.autoscale.autoscaler import Autoscaler

__all__ = ["Autoscaler"]
