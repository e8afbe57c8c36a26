"""Replica counts as pure functions of load. This runs inside Serve's controller: no torch, no I/O."""

from leadout.autoscale.autoscaler import Autoscaler

__all__ = ["Autoscaler"]
