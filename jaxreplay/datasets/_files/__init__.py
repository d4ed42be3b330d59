"""Kinds of file, read as arrays. These know nothing of episodes."""
