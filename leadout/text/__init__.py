"""Between text and tokens: chat templates, incremental decoding and stop strings."""
