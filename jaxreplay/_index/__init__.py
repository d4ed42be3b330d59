"""Which slots hold what, and their sampling probabilities."""
