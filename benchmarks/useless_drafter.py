"""Writes a drafter with another's shape and tokenizer, and random weights.

python -m benchmarks.useless_drafter HuggingFaceTB/SmolLM2-135M-Instruct FOLDER
"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

if __name__ == "__main__":
    name, folder = sys.argv[1:]
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
