"""One adapter for each protocol: its body becomes a `GenerationRequest`, and reply events its response."""
