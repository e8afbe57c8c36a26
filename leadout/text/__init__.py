"""Between text and tokens: chat templates, incremental decoding, stop strings, tool calls and reasoning."""
