"""The Drafter deployment, which proposes draft tokens for the Targets."""
