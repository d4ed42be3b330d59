"""Records, batches, counters, argument checks and random numbers."""
