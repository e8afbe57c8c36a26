"""Makes Triton interpret its kernels when there is no GPU. Import this before anything imports Triton."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
