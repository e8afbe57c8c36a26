"""What drafters compute from a target's features. A new one is a file here and a line in the table."""

from leadout.models.drafters.assistant import Assistant
from leadout.models.drafters.dflash import DFlash
from leadout.models.drafters.eagle3 import Eagle3
from leadout.models.drafters.medusa import Medusa
from leadout.models.drafters.mtp import Mtp
from leadout.models.drafters.network import DraftNetwork

# By method. An assistant is `mtp` too, but with a checkpoint of its own.
NETWORKS: dict[str, type[DraftNetwork]] = {
    "dflash": DFlash,
    "eagle3": Eagle3,
    "medusa": Medusa,  # type: ignore[type-abstract]  # no runner drives it, so it has no `forward`
    "mtp": Mtp,
    "assistant": Assistant,
}
