"""The Target, which runs the engine."""
