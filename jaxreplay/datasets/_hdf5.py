"""HDF5 groups as pytrees."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreplay._base.pytrees import PyTree


def read_tree(node: Any) -> PyTree:
    """A data set as an array, and a group as a dict, or as the tuple that Minari spells so."""
    if not isinstance(node, Mapping):
        return np.asarray(node[()])
    places = [f"_index_{i}" for i in range(len(node))]
    if set(node) == set(places):
        return tuple(read_tree(node[place]) for place in places)
    return {name: read_tree(child) for name, child in node.items()}
