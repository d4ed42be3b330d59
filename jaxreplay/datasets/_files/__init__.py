"""Reads each kind of file as arrays. These modules know nothing of episodes."""
