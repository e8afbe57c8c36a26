"""`leadout train`: the command, and its workers on Ray. The training itself is in `leadout.training`."""
