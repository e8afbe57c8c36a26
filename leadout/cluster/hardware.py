"""The cards that we know by Ray's name for them, and the cloud machines that hold them."""

import shutil

from leadout.errors import StartupError

USUAL_CARD = "L4"
# What a program can use, rounded down. Ray calls both sizes of A100 alike, so this is the smaller.
CARD_GIB = {"A10G": 22, "L4": 22, "L40S": 44, "A100": 39, "H100": 79, "H200": 139, "B200": 178}

# By the number of cards, or for CPU of cores.
_MACHINES = {
    "aws": {
        "CPU": {8: "m7i.2xlarge", 16: "m7i.4xlarge", 32: "m7i.8xlarge", 64: "m7i.16xlarge"},
        "A10G": {1: "g5.2xlarge", 4: "g5.12xlarge", 8: "g5.48xlarge"},
        "L4": {1: "g6.2xlarge", 4: "g6.12xlarge", 8: "g6.48xlarge"},
        "L40S": {1: "g6e.2xlarge", 4: "g6e.12xlarge", 8: "g6e.48xlarge"},
        "A100": {8: "p4d.24xlarge"},
        "H100": {1: "p5.4xlarge", 8: "p5.48xlarge"},
        "H200": {8: "p5en.48xlarge"},
        "B200": {8: "p6-b200.48xlarge"},
    },
    "gcp": {
        "CPU": {cores: f"n2-standard-{cores}" for cores in (8, 16, 32, 64)},
        "L4": {1: "g2-standard-8", 2: "g2-standard-24", 4: "g2-standard-48", 8: "g2-standard-96"},
        "A100": {cards: f"a2-highgpu-{cards}g" for cards in (1, 2, 4, 8)},
        "H100": {8: "a3-highgpu-8g"},
    },
}


def smallest_machine(cloud: str, kind: str, at_least: int) -> tuple[int, str]:
    """Its size and its name."""
    for size, name in _MACHINES[cloud].get(kind, {}).items():
        if size >= at_least:
            return size, name
    known = ", ".join(f"{max(sizes)} x {each}" for each, sizes in _MACHINES[cloud].items())
    raise StartupError(
        f"leadout knows no {cloud} machine with {at_least} x {kind}, only with up to {known}. "
        "Render for one of those, and edit the node type."
    )


def local_cards() -> list[float]:
    """The GiB of each card that Ray would find here."""
    if not shutil.which("nvidia-smi"):
        return []
    import torch  # which takes seconds

    return [
        torch.cuda.get_device_properties(each).total_memory / 2**30
        for each in range(torch.cuda.device_count())
    ]
