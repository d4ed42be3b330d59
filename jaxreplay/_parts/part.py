"""How a part describes itself, so that no other code needs a list of parts.

A part's attributes and methods start with an underscore, which hides them from users and not from
the library. Users extend a buffer through functions, and not by subclassing.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxreplay._base import checks
from jaxreplay._common.pytrees import leaf_names
from jaxreplay._index.table import TreeSpec


class Traits(NamedTuple):
    random: bool = False  # Whether the part needs a key.
    scored: bool = False  # Whether `add` must be given `priority=`.
    signed: bool = True  # Whether it allows a negative priority.
    uniform: bool = False  # Whether it draws all items equally often.
    by_age: bool | None = None  # True if it wants the ring in order of age, False if it breaks it.
    keeps_tree: bool = False  # Whether the slot table keeps a tree for it.
    saves_leaves: bool = False  # Whether that tree's leaves cannot be rebuilt from the entries.
    windowed: bool = False  # Whether a view's rows have a time axis.
    counts_uses: bool = False  # Whether the slot table must count each item's uses.
    why_unshardable: str = ""  # Why it would be wrong on one shard of several, if it would.


@dataclass(frozen=True)
class Part:
    """A sampler, an overflow rule or a view. Its fields are its settings."""

    _traits: ClassVar[Traits] = Traits()

    @property
    def _name(self) -> str:
        """The name under which the part is saved, and its tree is kept."""
        return type(self).__name__

    def _tree_spec(self, capacity: int) -> TreeSpec:
        """Returns the tree that the part works with, if it has one."""
        raise NotImplementedError

    def _checked_key(self, key: Array | None) -> Array | None:
        """Returns the key if the part is random. Otherwise it is None, so that one trace serves."""
        return checks.random_key(key, self._name) if self._traits.random else None

    def _saved_form(self, role: str) -> dict[str, Any]:
        """Returns the part's name and hyperparameters as JSON values.

        A number is rounded to float32, and then written with the fewest digits that give that.
        """
        saved: dict[str, Any] = {role: self._name}
        for name, value in zip(leaf_names(self), jax.tree.leaves(self), strict=True):
            saved[name] = np.asarray(value, np.float32).astype(str).astype(float).tolist()
        return saved
