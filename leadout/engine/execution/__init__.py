"""One pass: from runs of tokens, through the model on every rank, to drawn tokens."""
