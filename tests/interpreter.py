"""Without a card, the tests interpret Triton's kernels. This must precede any import of Triton."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
