"""Buffers made of buffers."""
