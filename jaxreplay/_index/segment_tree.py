"""The sum tree on its own, for users."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._backend.indexing import NO_INDEX, gather_fill, scatter_largest
from jaxreplay._backend.jit import compiled
from jaxreplay._backend.numbers import is_negative
from jaxreplay._base import checks
from jaxreplay._common.pytrees import STATIC, pytree_dataclass
from jaxreplay._index.draw import Draw
from jaxreplay._index.sampling_trees import SumTree
from jaxreplay._index.tree import FAN, Nodes


@pytree_dataclass
@dataclass(frozen=True)
class SegmentTree:
    """`capacity` weights, with their total, prefix search and weighted draws in O(log capacity).

    Like a buffer, this holds only settings, and its pure methods take a state. Sums are
    recomputed, never adjusted, so they do not drift.

    >>> tree = jxr.SegmentTree(3)
    >>> state = tree.set(tree.init(), [0, 2], [1.0, 3.0])
    >>> float(tree.total(state)), tree.search(state, [0.5, 1.0]).tolist()
    (4.0, [0, 2])
    """

    capacity: int = field(metadata=STATIC)

    def __post_init__(self) -> None:
        capacity = checks.whole_number("capacity", self.capacity, most=checks.MAX_CAPACITY)
        object.__setattr__(self, "capacity", capacity)

    def init(self) -> Nodes:
        """Returns a state in which every weight is 0."""
        return SumTree(self.capacity).empty()

    def set(
        self, state: Nodes, indices: ArrayLike, weights: ArrayLike, *, mask: ArrayLike | None = None
    ) -> Nodes:
        """Returns the state with `weights` at `indices`, where `mask` is true.

        `weights` and `mask` broadcast to the shape of `indices`. Of repeats, the largest wins.

        An index out of range, or a weight that is negative, not finite or above float32's largest
        / (2 * capacity), raises if it is a Python or NumPy value. As a JAX value it is ignored.
        """
        index = self._indices(indices)
        where = checks.mask(mask, index.shape)
        weight = checks.priorities(weights, "weights", index.shape, where=where, signed=False)
        if not isinstance(where, Array):
            self._check_host_values(state, index, weight, np.broadcast_to(where, index.shape))
        return self._set(state, index, weight, where)

    def get(self, state: Nodes, indices: ArrayLike) -> Array:
        """Returns float32 weights in the shape of `indices`, and 0 for an index out of range."""
        return self._get(state, self._indices(indices))

    def total(self, state: Nodes) -> Array:
        """Returns the sum of all weights, as a float32 scalar."""
        self._checked_tree(state)
        return state.root

    def search(self, state: Nodes, prefixes: ArrayLike) -> Array:
        """Returns for each prefix the first index at which the weights' running sum passes it.

        The result is int32 in the shape of `prefixes`. The index always has weight: a prefix of
        `total` or more finds the last such index, and a negative one the first. It is `capacity`
        if all weights are 0 or the prefix is NaN.
        """
        return self._search(state, checks.typed(prefixes, np.dtype(np.float32), "prefixes"))

    def sample(self, state: Nodes, key: Array, n: int) -> Draw:
        """Makes `n` independent draws in proportion to weight.

        Returns `(indices, valid, probability)`: int32[n], bool[n] and float32[n]. If all weights
        are 0, every row is invalid, with index `capacity` and probability 0.
        """
        return self._sample(state, checks.random_key(key, "sample"), checks.whole_number("n", n))

    def _check_host_values(
        self, state: Nodes, index: checks.Values, weight: checks.Values, where: np.ndarray
    ) -> None:
        """Raises for an index or a weight that `set` cannot take, unless it is a JAX value."""
        if not isinstance(index, Array):
            is_bad = where & ((index < 0) | (index >= self.capacity))
            if is_bad.any():
                raise ValueError(
                    f"indices holds {index[is_bad][0]}, but must be from 0 to {self.capacity - 1}."
                )
        if not isinstance(weight, Array):
            is_bad = where & ~self._checked_tree(state).can_hold(weight)
            if is_bad.any():
                raise ValueError(
                    f"weights holds {weight.max()!s}, so a sum of {self.capacity} could overflow."
                )

    @compiled()
    def _set(self, state: Nodes, index: ArrayLike, weight: ArrayLike, mask: ArrayLike) -> Nodes:
        tree = self._checked_tree(state)
        index, weight, mask = (x.ravel() for x in jnp.broadcast_arrays(index, weight, mask))
        weight = weight.astype(jnp.float32)
        index, fits = checks.cast(index, jnp.int32)
        is_valid = (index < self.capacity) & tree.can_hold(weight) & ~is_negative(weight)
        index = jnp.where(mask & fits & is_valid, index, NO_INDEX)
        # The leaves are written and read back first, so that repeats of an index agree.
        elements = tree.tilings[0].element_index(index)
        leaves = scatter_largest(state.levels[0], elements, weight)
        state = Nodes.of((leaves, *state.levels[1:]), state.root)
        return tree.write(state, index, gather_fill(leaves, elements))

    @compiled()
    def _get(self, state: Nodes, index: ArrayLike) -> Array:
        tiling = self._checked_tree(state).tilings[0]
        index, fits = checks.cast(jnp.asarray(index), jnp.int32)
        return tiling.gather_fill(state.levels[0], jnp.where(fits, index, NO_INDEX))

    @compiled()
    def _search(self, state: Nodes, prefixes: ArrayLike) -> Array:
        tree = self._checked_tree(state)
        targets = jnp.maximum(jnp.asarray(prefixes, jnp.float32), 0)
        found = tree.search(state, targets.ravel()).reshape(targets.shape)
        return jnp.where((state.root > 0) & ~jnp.isnan(targets), found, self.capacity)

    @compiled("n")
    def _sample(self, state: Nodes, key: Array, n: int) -> Draw:
        return self._checked_tree(state).draw(state, key, n)

    def _indices(self, indices: ArrayLike) -> checks.Values:
        return checks.typed(indices, np.dtype(np.int32), "indices")

    def _checked_tree(self, state: Nodes) -> SumTree:
        """Returns the tree, after checking that the state is one of it."""
        tree = SumTree(self.capacity)
        shapes = [*(tiling.array_shape for tiling in tree.tilings[:-1]), (FAN + 1,)]
        if not isinstance(state, Nodes) or [a.shape for a in jax.tree.leaves(state)] != shapes:
            raise ValueError(
                f"state does not come from {self}.init(). For a stack of states, use jax.vmap."
            )
        return tree
