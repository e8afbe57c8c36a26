"""The options of a training job. The command line imports this file, so it must stay free of torch."""

from pathlib import Path
from typing import Literal, NamedTuple

Method = Literal["dflash", "eagle3", "medusa", "draft_model"]


class TrainingOptions(NamedTuple):
    prompts: Path
    out: Path
    max_seconds: float  # for the whole job, over all its attempts
    method: Method | None = None
    initial_drafter: str | None = None  # the drafter to fine-tune, from --from
    block_size: int | None = None
    max_length: int = 2048  # tokens in a prompt and its reply
    cache: Path | None = None  # by default the feature cache is removed when the job ends
    cache_bytes: float = 20e9
    num_workers: int = 1
    overwrite: bool = False
