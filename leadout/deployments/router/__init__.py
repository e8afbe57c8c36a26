"""The Router, which speaks HTTP and text to clients, and token ids to the Targets."""
