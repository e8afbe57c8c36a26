"""How each method's network is initialized, run and saved in training. The networks are those that serve."""

from leadout.training.methods.base import TrainableDrafter
from leadout.training.methods.dflash import TrainableDFlash
from leadout.training.methods.draft_model import TrainableDraftModel
from leadout.training.methods.eagle3 import TrainableEagle3
from leadout.training.methods.medusa import TrainableMedusa

__all__ = ["METHODS", "TrainableDrafter"]

METHODS: dict[str, type[TrainableDrafter]] = {
    "dflash": TrainableDFlash,
    "eagle3": TrainableEagle3,
    "medusa": TrainableMedusa,
    "draft_model": TrainableDraftModel,
}
