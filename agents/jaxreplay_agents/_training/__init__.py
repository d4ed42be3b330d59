"""The compiled training loops, and the host code that drives and evaluates them."""
