"""Samplers, overflow rules and views."""
