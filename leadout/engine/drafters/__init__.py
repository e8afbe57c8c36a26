"""Sources of guesses. None of them can change a reply."""
