"""Replica counts as functions of load. This runs inside Serve's controller: no torch, and no waiting."""

from leadout.autoscale.autoscaler import Autoscaler

__all__ = ["Autoscaler"]
