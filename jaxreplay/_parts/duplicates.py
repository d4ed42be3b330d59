"""Which rows of a batch are duplicates, given where the overflow rule would put them."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.indexing import iota
from jaxreplay._backend.jit import vary
from jaxreplay._backend.versions import while_loop
from jaxreplay._common.pytrees import PyTree
from jaxreplay._index.hash_table import same_bits
from jaxreplay._parts.overflow import Placer


def newcomers(keys: PyTree, found: Array, none: int, wanted: Array, place: Placer) -> Array:
    """bool[n]: the `wanted` rows whose key is not stored when they are reached.

    `found` is the slot that holds each key before the batch comes, or `none`. Whether a row is a
    duplicate depends on which items earlier rows displaced, and so on which of those rows were
    duplicates. Each pass places a guess and corrects it, and gets at least one more row right.
    """
    n, absent = len(wanted), found == none
    if n == 1:
        return wanted & absent
    rows, turn, earlier = jax.tree.leaves(keys), iota(n), jnp.tri(n, k=-1, dtype=bool)
    twins = earlier & jax.vmap(jax.vmap(same_bits, (None, 0)), (0, None))(rows, rows)

    def correct(guesses: tuple[Array, Array]) -> tuple[Array, Array]:
        _, slot, accepted, _ = place(guesses[1])
        slot = jnp.where(accepted, slot, -1)
        gone = absent | (earlier & (slot[None] == found[:, None])).any(axis=1)
        leaves_at = jnp.where(earlier.T & (slot[None] == slot[:, None]), turn[None], n).min(axis=1)
        repeats = (twins & accepted[None] & (leaves_at[None] >= turn[:, None])).any(axis=1)
        return guesses[1], wanted & gone & ~repeats

    guess = wanted & absent & ~(twins & wanted[None]).any(axis=1)
    start = vary((~guess, guess), like=(rows, found, wanted))
    return while_loop(lambda guesses: (guesses[0] != guesses[1]).any(), correct, start)[1]
