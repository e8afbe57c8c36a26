"""The drafting methods. A new one is a file in this folder, a line here, and a name in the settings."""

from collections.abc import Callable

from leadout.engine.blueprint import Blueprint
from leadout.engine.drafters.draft_model import DraftModel
from leadout.engine.drafters.interface import Drafter
from leadout.engine.drafters.ngram import NgramDrafter

METHODS: dict[str, Callable[[Blueprint], Drafter]] = {
    "draft_model": DraftModel.load,
    "ngram": NgramDrafter.load,
}
