"""What drafters compute from a target's features. A new one is a file here and a line in the table."""

from leadout.engine.drafters.networks.assistant import Assistant
from leadout.engine.drafters.networks.dflash import DFlash
from leadout.engine.drafters.networks.eagle3 import Eagle3
from leadout.engine.drafters.networks.medusa import Medusa
from leadout.engine.drafters.networks.mtp import Mtp
from leadout.engine.drafters.networks.network import Network

# By method. An assistant is `mtp` too, but with a checkpoint of its own.
NETWORKS: dict[str, type[Network]] = {
    "dflash": DFlash,
    "eagle3": Eagle3,
    "medusa": Medusa,  # type: ignore[type-abstract]  # no runner drives it, so it has no `forward`
    "mtp": Mtp,
    "assistant": Assistant,
}
