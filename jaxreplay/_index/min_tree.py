"""A tree of minima, which finds the items of lowest priority."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._index.tree import FAN_BITS, Nodes, Tree, children_of

LARGEST_WORD = np.uint32(0xFFFFFFFF)
INDEX_WORD = 3  # A node is four words. The first three order the leaves, and the last is the index.

Words = tuple[Array, ...]


@dataclass(frozen=True)
class MinTree(Tree):
    """A tree in which a node is the least of the uint32[4] below it, in lexicographic order."""

    @property
    def identity(self) -> np.ndarray:
        return np.full(4, LARGEST_WORD)

    def parents(self, siblings: Array) -> Array:
        words = tuple(siblings[..., i] for i in range(4))
        return jnp.stack(lax.reduce(words, tuple(self.identity), _lesser, (1,)), axis=-1)

    def least(self, nodes: Nodes, n: int) -> Array:
        """Returns uint32[n, 4]: the `n` least leaves in order, and then identities.

        They all lie below the `n` least nodes of each level, so the descent keeps only those.
        """
        best = nodes.root[None]
        if n == 1:
            return best
        for depth, (tiling, level) in enumerate(self._from_the_top(nodes)):
            # A node is a copy of a leaf, whose index tells which node of its level it is.
            height = len(nodes.levels) - depth
            parent = best[:, INDEX_WORD] >> min(FAN_BITS * height, 31)
            children = children_of(tiling, level, parent.astype(jnp.int32))
            is_real = best[:, INDEX_WORD] < self.capacity
            children = jnp.where(is_real[:, None, None], children, LARGEST_WORD)
            words = lax.sort(tuple(children.reshape(-1, 4).T), num_keys=3, is_stable=False)
            best = jnp.stack([word[:n] for word in words], axis=-1)
        return jnp.concatenate([best, self._identities(n - len(best))])


def _lesser(left: Words, right: Words) -> Words:
    left_is_less = left[3] < right[3]
    for i in (2, 1, 0):
        left_is_less = (left[i] < right[i]) | ((left[i] == right[i]) & left_is_less)
    return tuple(lax.select(left_is_less, *pair) for pair in zip(left, right, strict=True))
