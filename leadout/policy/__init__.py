"""Block size or bypass, as pure functions of queue depth, costs and acceptance."""
