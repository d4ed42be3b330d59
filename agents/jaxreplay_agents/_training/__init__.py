"""The training loops, and the host code that drives and evaluates them."""
