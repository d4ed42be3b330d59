"""Records, batches, counts, argument checks and random words."""
