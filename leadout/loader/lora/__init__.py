"""PEFT LoRA folders, which are merged into their base as its weights load."""
