"""The quantized weight formats, one to a file."""
