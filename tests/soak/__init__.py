"""`make soak`: the long checks behind docs/reliability.md."""
