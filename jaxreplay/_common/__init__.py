"""Plumbing that knows nothing of replay. The library and the agents share it."""
