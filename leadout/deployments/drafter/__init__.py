"""The Drafter, which guesses for the Targets."""
