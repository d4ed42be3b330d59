"""Finds the rows of a batch that are duplicates, given where the overflow rule would put them."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.indexing import NO_INDEX, iota
from jaxreplay._backend.jit import vary
from jaxreplay._backend.versions import while_loop
from jaxreplay._common.pytrees import PyTree
from jaxreplay._index.hash_table import same_bits
from jaxreplay._parts.overflow import Placer


def non_duplicates(keys: PyTree, found: Array, no_slot: int, wanted: Array, place: Placer) -> Array:
    """Returns bool[n]: the `wanted` rows whose key is not stored at the moment when they arrive.

    Whether a row is a duplicate depends on which items earlier rows displaced, and so on which of
    those rows were duplicates. So this places a guess and corrects it, until it no longer changes.
    Each pass gets at least one more row right.

    Args:
        found: int32[n], the slot that holds each row's key before the batch, or `no_slot`.
    """
    n = len(wanted)
    was_absent = found == no_slot
    if n == 1:
        return wanted & was_absent

    # In these [n, n] arrays, the first axis is a row, and the second is another that it meets.
    fields = jax.tree.leaves(keys)
    row = iota(n)
    is_earlier = jnp.tri(n, k=-1, dtype=bool)
    has_same_key = jax.vmap(jax.vmap(same_bits, (None, 0)), (0, None))(fields, fields)
    is_earlier_copy = is_earlier & has_same_key

    def correct(guesses: tuple[Array, Array]) -> tuple[Array, Array]:
        _, guess = guesses
        placement = place(guess)
        slot = jnp.where(placement.accepted, placement.slot, NO_INDEX)
        was_displaced = (is_earlier & (slot[None] == found[:, None])).any(axis=1)
        lacks_old_copy = was_absent | was_displaced
        is_later_in_slot = is_earlier.T & (slot[None] == slot[:, None])
        displaced_by = jnp.where(is_later_in_slot, row[None], n).min(axis=1)
        is_accepted_copy = is_earlier_copy & placement.accepted[None]
        has_new_copy = (is_accepted_copy & (displaced_by[None] >= row[:, None])).any(axis=1)
        return guess, wanted & lacks_old_copy & ~has_new_copy

    def has_changed(guesses: tuple[Array, Array]) -> Array:
        previous, latest = guesses
        return (previous != latest).any()

    # The first guess is right if no row displaces anything.
    first_guess = wanted & was_absent & ~(is_earlier_copy & wanted[None]).any(axis=1)
    start = vary((~first_guess, first_guess), like=(fields, found, wanted))
    _, final_guess = while_loop(has_changed, correct, start)
    return final_guess
