"""The Target deployment, which runs the engine."""
