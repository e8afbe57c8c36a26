"""A drafter that learns while it serves, without Ray: its examples, its versions, and the Trainer's work."""
