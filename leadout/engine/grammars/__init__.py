"""Structured output: a constraint becomes a grammar, which masks each draw."""
