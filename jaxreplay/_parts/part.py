"""How a part describes itself, so that no other code needs a list of parts.

The methods of parts are private, since users extend through functions and not by subclassing.
The buffers reach them through the functions of this folder.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jaxreplay._base import checks
from jaxreplay._common.pytrees import leaf_names
from jaxreplay._index.table import Specs, TreeSpec


class Traits(NamedTuple):
    random: bool = False  # Whether it needs a key.
    scored: bool = False  # Whether priorities are scores, which have no default.
    signed: bool = True  # Whether a priority may be negative.
    uniform: bool = False  # Whether it draws all items equally often.
    by_age: bool | None = None  # Whether it wants the ring in order of age, or would break that.
    indexed: bool = False  # Whether the slot table keeps its tree.
    saves_leaves: bool = False  # Whether that tree cannot be rebuilt from the entries.
    windowed: bool = False  # Whether a view's rows have a time axis.
    counts_uses: bool = False  # Whether the slot table must keep use counts.
    unshardable: str = ""  # Why it would be wrong on one shard of several.


@dataclass(frozen=True)
class Part:
    _traits: ClassVar[Traits] = Traits()

    def _spec(self, capacity: int) -> TreeSpec:
        """The tree that it needs."""
        raise NotImplementedError


def traits(part: Part) -> Traits:
    return part._traits


def name_of(part: Part) -> str:
    return type(part).__name__


def tree_specs(capacity: int, *parts: Part) -> Specs:
    return {name_of(part): part._spec(capacity) for part in parts if part._traits.indexed}


def key_for(part: Part, key: Any) -> Any:
    """The key, for a part that needs one; None for the others, so that they keep one trace."""
    return checks.random_key(key, name_of(part)) if part._traits.random else None


def saved_form(role: str, part: Part) -> dict[str, Any]:
    """Its name and hyperparameters, as JSON: through float32, and in their shortest spelling."""
    values = (np.asarray(leaf, np.float32) for leaf in jax.tree.leaves(part))
    numbers = (value.astype(str).astype(float).tolist() for value in values)
    return {role: name_of(part), **dict(zip(leaf_names(part), numbers, strict=True))}
