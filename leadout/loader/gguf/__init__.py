"""GGUF files, presented as the folder and the tensors that transformers would have saved."""
