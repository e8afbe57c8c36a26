"""The weight formats, one to a file, and the `quantization_config` that names them."""
