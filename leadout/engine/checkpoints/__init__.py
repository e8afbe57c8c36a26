"""From a model's name to its tensors, packed for a back end."""
