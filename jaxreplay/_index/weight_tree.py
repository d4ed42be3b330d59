"""Draws leaves in proportion to their weights, by descending a tree from its root."""

import abc
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.barriers import materialize_on_cpu
from jaxreplay._backend.indexing import NO_INDEX, gather_clip, iota, scatter_drop
from jaxreplay._backend.jit import max_over_instances, vary
from jaxreplay._backend.numbers import count, count_before
from jaxreplay._backend.versions import while_loop
from jaxreplay._base import random
from jaxreplay._index.draw import Draw
from jaxreplay._index.tree import FAN, Nodes, Tree, children_of

_DRAWS_PER_ROUND = 32


class _Progress(NamedTuple):
    """How far a distinct draw of n rows has come."""

    nodes: Nodes  # The tree without the leaves that were drawn.
    key: Array
    num_drawn: Array  # int32[]
    indices: Array  # int32[n]
    leaves: Array  # [n, *node]


@dataclass(frozen=True)
class WeightTree(Tree):
    """A tree whose leaves can be drawn in proportion to their weights."""

    @abc.abstractmethod
    def weights(self, siblings: Array) -> Array:
        """Returns float32[n, FAN]: the weights within each row of siblings, up to a factor."""

    @abc.abstractmethod
    def probability(self, leaves: Array, root: Array) -> Array:
        """Returns the probability of drawing each of these leaves."""

    @abc.abstractmethod
    def can_draw(self, nodes: Nodes) -> Array:
        """Returns whether any leaf has weight."""

    def distinct_probability(self, leaves: Array, root_before: Array, root_after: Array) -> Array:
        """Returns the probability that each leaf of a distinct draw reports."""
        return self.probability(leaves, root_before)

    def draw(self, nodes: Nodes, key: Array, n: int) -> Draw:
        """Returns `n` independent draws."""
        index, leaves = self._descend(nodes, self._salts(key), n)
        probability = self.probability(leaves, nodes.root)
        return Draw.where(self.can_draw(nodes), index, probability, no_slot=self.capacity)

    def draw_distinct(self, nodes: Nodes, key: Array, n: int) -> tuple[Nodes, Draw, Array]:
        """Draws up to `n` leaves without replacement.

        Independent draws with their repeats dropped have the right distribution. They come in
        rounds, and each round clears its leaves, so that a few heavy ones cannot stall the next.

        Returns the tree with the drawn leaves cleared, the draw, and those leaves as they were.
        """
        round_size = min(n, _DRAWS_PER_ROUND)
        is_earlier = jnp.tri(round_size, k=-1, dtype=bool)

        def is_unfinished(progress: _Progress) -> Array:
            return max_over_instances((progress.num_drawn < n) & self.can_draw(progress.nodes))

        def draw_round(progress: _Progress) -> _Progress:
            next_key, round_key = jax.random.split(progress.key)
            index, leaves = self._descend(progress.nodes, self._salts(round_key), round_size)
            is_repeat = jnp.any(is_earlier & (index[:, None] == index[None, :]), axis=1)
            is_new = ~is_repeat & self.can_draw(progress.nodes)
            row = jnp.where(is_new, progress.num_drawn + count_before(is_new), n)
            drawn = jnp.where(row < n, index, NO_INDEX)
            return _Progress(
                nodes=self.write(progress.nodes, drawn, self._identities(round_size), unique=True),
                key=next_key,
                num_drawn=progress.num_drawn + count(is_new),
                indices=scatter_drop(progress.indices, row, index, unique=True),
                leaves=scatter_drop(progress.leaves, row, leaves, unique=True),
            )

        start = _Progress(nodes, key, jnp.int32(0), iota(n), self._identities(n))
        end = while_loop(is_unfinished, draw_round, vary(start, like=start))
        valid = iota(n) < end.num_drawn
        probability = self.distinct_probability(end.leaves, nodes.root, end.nodes.root)
        draw = Draw.where(valid, end.indices, probability, no_slot=self.capacity)
        return end.nodes, draw, end.leaves

    def _salts(self, key: Array) -> Array:
        # Each level gets its own fraction: one float32 cannot tell 2^20 leaves apart fairly.
        return random.salts(key, len(self.tilings))

    def _descend(self, nodes: Nodes, salts: Array, n: int) -> tuple[Array, Array]:
        """Returns the indices of `n` random leaves, and those leaves."""
        fractions = materialize_on_cpu(random.fractions(random.words_from_salts(salts, n)))
        index = jnp.zeros(n, jnp.int32)
        for (tiling, level), fraction in zip(self._from_the_top(nodes), fractions, strict=True):
            children = children_of(tiling, level, index)
            sums = running_sums(self.weights(children))
            first_child = index * FAN
            index = materialize_on_cpu(first_child + choose_child(sums, fraction * sums[-1]))
        leaves = jax.vmap(gather_clip)(children, index & (FAN - 1))
        return index, leaves


def running_sums(weights: Array) -> list[Array]:
    """Returns the cumulative sums of [n, FAN] weights, as columns. XLA cannot fuse `cumsum`."""
    return list(itertools.accumulate(weights[:, child] for child in range(FAN)))


def choose_child(sums: list[Array], target: Array) -> Array:
    """Returns the first child whose running sum passes `target`, which is at least 0.

    However the sums and the target were rounded, this is never a child of weight 0, unless all are.
    """
    # This steps down by one bit. A product could round back up, where subnormals are kept.
    total_bits = lax.bitcast_convert_type(sums[-1], jnp.int32)
    just_below_total = lax.bitcast_convert_type(total_bits - 1, jnp.float32)
    target = jnp.where(target < just_below_total, target, just_below_total)
    is_skipped = [(running_sum <= target).astype(jnp.int32) for running_sum in sums[:-1]]
    return sum(is_skipped[1:], start=is_skipped[0])
