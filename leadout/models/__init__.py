"""The model families, their shared layers and the drafters' networks."""
