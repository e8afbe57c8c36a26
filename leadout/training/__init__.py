"""`leadout train`: a drafter fitted to the operator's own traffic."""
