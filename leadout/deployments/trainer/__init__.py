"""The Trainer deployment, which learns a drafter from what the Targets serve."""
