"""What the layers keep between passes, who holds it, and how much of it fits."""
