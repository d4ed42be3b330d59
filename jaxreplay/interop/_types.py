"""The types that the adapters share. They import only public names from the rest of jaxreplay."""

from typing import Any

PyTree = Any  # Nested tuples, dicts and records of arrays. Python's types cannot express this.
