"""Grammars: constraints on a reply, compiled and matched by llguidance."""
