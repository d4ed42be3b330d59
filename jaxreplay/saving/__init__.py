"""Companions of `jaxreplay.save`, `load` and `Journal`. See docs/saving.md."""

from jaxreplay.saving._checkpoint import from_arrays, load_extras, to_arrays
from jaxreplay.saving._summary import summary

__all__ = ["from_arrays", "load_extras", "summary", "to_arrays"]
