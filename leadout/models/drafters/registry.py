"""The networks that draft from a target's hidden states. A new one is a file here and a line in the table."""

from leadout.models.drafters.assistant import Gemma4Assistant
from leadout.models.drafters.dflash import DFlash
from leadout.models.drafters.eagle3 import Eagle3
from leadout.models.drafters.medusa import Medusa
from leadout.models.drafters.mtp import Qwen3_5MTP
from leadout.models.drafters.network import DraftNetwork

# By method. The method `mtp` with a checkpoint of its own means "assistant".
NETWORKS: dict[str, type[DraftNetwork]] = {
    "dflash": DFlash,
    "dspark": DFlash,
    "eagle3": Eagle3,
    "medusa": Medusa,  # type: ignore[type-abstract]  # no model runner drives it, so it has no `forward`
    "mtp": Qwen3_5MTP,
    "assistant": Gemma4Assistant,
}
