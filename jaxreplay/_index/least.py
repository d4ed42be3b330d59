"""Trees of minima: of priorities, to find who leaves, and of uses, to find who is drawn."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._index.tree import FAN_BITS, Nodes, Tree, WeightTree, pairwise, siblings

_NO_WORD = np.uint32(0xFFFFFFFF)
MOST_USES = 2**31 - 2  # A count stays there.


@dataclass(frozen=True)
class LeastTree(Tree):
    """A node is the least of the uint32[4] below it, in lexicographic order."""

    @property
    def blank(self) -> np.ndarray:
        return np.full(4, _NO_WORD)

    def parents(self, rows: Array) -> Array:
        def least(left: tuple[Array, ...], right: tuple[Array, ...]) -> tuple[Array, ...]:
            less = left[3] < right[3]
            for i in (2, 1, 0):
                less = (left[i] < right[i]) | ((left[i] == right[i]) & less)
            return tuple(lax.select(less, *pair) for pair in zip(left, right, strict=True))

        words = tuple(rows[..., i] for i in range(4))
        return jnp.stack(lax.reduce(words, tuple(self.blank), least, (1,)), axis=-1)

    def least(self, nodes: Nodes, n: int) -> Array:
        """uint32[n, 4]: the `n` least leaves, in order. A leaf's last word must be its index.

        They all lie below the `n` least nodes of each level.
        """
        best = nodes.root[None]
        if n == 1:
            return best
        for depth, (tiling, level) in enumerate(self._downwards(nodes)):
            parent = best[:, 3] >> min(FAN_BITS * (len(nodes.levels) - depth), 31)
            children = siblings(tiling, level, parent.astype(jnp.int32))
            children = jnp.where((best[:, 3] < self.capacity)[:, None, None], children, _NO_WORD)
            words = lax.sort(tuple(children.reshape(-1, 4).T), num_keys=3, is_stable=False)
            best = jnp.stack([word[:n] for word in words], axis=-1)
        return jnp.concatenate([best, self._blanks(n - len(best))])


@dataclass(frozen=True)
class LevelTree(WeightTree):
    """A node is (the fewest uses below it, how many leaves have that few). Only those are drawn."""

    @property
    def blank(self) -> np.ndarray:
        return np.array([MOST_USES + 1, 0], np.int32)

    def parents(self, rows: Array) -> Array:
        fewest, counts = self._lowest(rows)
        return jnp.stack([fewest, pairwise(lax.add, counts)], axis=-1)

    def weights(self, rows: Array) -> Array:
        return self._lowest(rows)[1].astype(jnp.float32)

    def share(self, leaves: Array, root: Array) -> Array:
        return 1 / root[1]

    def first_chances(self, leaves: Array, root: Array, rest: Array) -> Array:
        """One over the size of each row's level: the rows drawn from it, and any that are left."""
        level = leaves[:, 0]
        start, end = (jnp.searchsorted(level, level, side) for side in ("left", "right"))
        return 1 / (end - start + jnp.where(level == rest[0], rest[1], 0))

    def can_draw(self, nodes: Nodes) -> Array:
        return nodes.root[1] > 0

    def _lowest(self, rows: Array) -> tuple[Array, Array]:
        fewest = pairwise(lax.min, rows[..., 0])
        return fewest, jnp.where(rows[..., 0] == fewest[:, None], rows[..., 1], 0)
