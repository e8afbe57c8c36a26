"""Checks that a file from an earlier release opens whole, though its format has gained keys since."""

import json


def assert_opens_whole(model, stored_text):
    """Assert that `model`, written out again, holds every value of the stored JSON."""
    stored = json.loads(stored_text)
    assert _cut_to_keys_of(stored, json.loads(model.model_dump_json())) == stored


def _cut_to_keys_of(stored, written):
    if isinstance(stored, dict):
        return {key: _cut_to_keys_of(stored[key], written[key]) for key in stored}
    if isinstance(stored, list):
        return [_cut_to_keys_of(*pair) for pair in zip(stored, written, strict=True)]
    return written
