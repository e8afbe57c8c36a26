"""Drafting ahead: a draft model on its own GPU prepares the next blocks while the target verifies.

A step's **outcome**, for one sequence, is the length that the sequence reaches and its last token. The
drafter gives each likely outcome a **branch**, and drafts a block on it. The target picks the block of the
outcome that came true. The idea is from Speculative Speculative Decoding (ICLR 2026).
"""
