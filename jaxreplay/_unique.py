"""A hash table over the slots, which finds the item with a given key."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay import _random
from jaxreplay._backend.cpu import chase, pin
from jaxreplay._backend.indexing import iota, peek, put
from jaxreplay._backend.tiling import Tiling
from jaxreplay._jax import PyTree, vary
from jaxreplay._overflow import Placer
from jaxreplay._slots import Books
from jaxreplay._store import Store

_NEXT, _PREVIOUS = 0, 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Chains:
    """`capacity` circular lists of slots, one for each hash value.

    Node i < capacity is slot i, and node capacity + h heads the list of hash h. A freed slot
    stays in its list, where lookups pass over it, until it is filled again. So removing items
    costs nothing here, and lists hold one slot on average however many items have come and gone.
    """

    links: Array  # int32[2 * capacity, 2]: each node's next and previous one; tiled
    capacity: int = field(metadata={"static": True})

    @classmethod
    def empty(cls, capacity: int) -> "Chains":
        return cls(_tiling(capacity).tile(jnp.stack([iota(2 * capacity)] * 2, axis=1)), capacity)

    @classmethod
    def of(cls, keys: Store, stored: Array) -> "Chains":
        """The table over a store of keys, where bool[capacity] says which slots hold one."""
        empty, slot = cls.empty(len(stored)), iota(len(stored))

        def head(slot: Array) -> Array:
            return empty.heads(keys.read(slot[None]))[0]

        # In blocks, since hashing widens every value to a word. A free slot is its own list.
        heads = jnp.where(stored, lax.map(head, slot, batch_size=256), slot)
        heads, slot = lax.sort((heads, slot), num_keys=2)
        first = (heads != jnp.roll(heads, 1)).at[0].set(True)
        last = jnp.roll(first, -1)
        before = jnp.where(first, heads, jnp.roll(slot, 1))
        return empty._join(before, slot, jnp.ones_like(last))._join(
            slot, heads, last & (heads != slot)
        )

    def heads(self, keys: PyTree) -> Array:
        """int32[n]: the list to which each of a batch of keys belongs."""
        words = jnp.concatenate([_words(rows) for rows in jax.tree.leaves(keys)], axis=1)
        salt = _random.scramble(jnp.arange(1, words.shape[1] + 1, dtype=jnp.uint32))
        digest = _random.scramble(_random.scramble(words) + salt[None]).sum(1, dtype=jnp.uint32)
        return self.capacity + (digest % self.capacity).astype(jnp.int32)

    def find(self, books: Books, stored: Store, keys: PyTree, heads: Array) -> Array:
        """int32[n]: the live slot whose key in `stored` has the same bits, or else `capacity`."""

        def one(key: list[Array], head: Array) -> Array:
            def keep_looking(node: Array) -> Array:
                found = _same(stored.rows(node), key)
                return (node < self.capacity) & ~(found & books.read(node).live)

            def follow(node: Array) -> Array:
                return self._read(node)[_NEXT]

            return jnp.minimum(lax.while_loop(keep_looking, follow, follow(head)), self.capacity)

        return jax.vmap(one)(stored.layout.pack(keys), heads)

    def move(self, slot: Array, head: Array) -> "Chains":
        """Moves distinct slots to the fronts of lists, in turn. `capacity` moves none."""

        def row_of(node: Array) -> Array:
            return jnp.where(moving[None] & (slot[None] == node[:, None]), row[None], -1).max(1)

        row, moving = iota(len(slot)), slot < self.capacity
        after, before = pin(self._read(slot)).T
        # Neighbours may move too, so each run of them is cut out whole.
        last = chase(jnp.where(row_of(after) < 0, row, row_of(after)), len(slot))
        cut = self._join(before, peek(after, last), moving & (row_of(before) < 0))

        mates = jnp.where(moving[None] & (head[None] == head[:, None]), row[None], -1)
        older = jnp.where(mates < row[:, None], mates, -1).max(1)
        behind = jnp.where(older < 0, pin(cut._read(head))[:, _NEXT], peek(slot, older))
        return cut._join(slot, behind, moving)._join(head, slot, moving & (mates.max(1) == row))

    def _read(self, node: Array) -> Array:
        return _tiling(self.capacity).peek(self.links, node)

    def _join(self, left: Array, right: Array, where: Array) -> "Chains":
        """Makes neighbours of pairs of nodes. No node may be on the same side of two."""
        links = self.links
        for node, side, neighbour in ((left, _NEXT, right), (right, _PREVIOUS, left)):
            at = _tiling(self.capacity).element(jnp.where(where, node, -1), side)
            links = put(links, at, neighbour, unique=True)
        return Chains(links, self.capacity)


def _tiling(capacity: int) -> Tiling:
    return Tiling.of(2 * capacity, (2,))


def newcomers(stored: Store, keys: PyTree, found: Array, wanted: Array, place: Placer) -> Array:
    """bool[n]: the `wanted` rows whose key is not stored on their turn.

    `found` is the slot that holds each key before the first row comes. Whether a row is a duplicate
    depends on whom earlier rows displaced, and so on which of those were duplicates. A pass over
    the batch places a guess, and corrects it. It is right for at least one more row each time.
    """
    n, absent = len(wanted), found == stored.layout.capacity
    if n == 1:
        return wanted & absent
    rows, turn, earlier = stored.layout.pack(keys), iota(n), jnp.tri(n, k=-1, dtype=bool)
    twins = earlier & jax.vmap(jax.vmap(_same, (None, 0)), (0, None))(rows, rows)

    def correct(guesses: tuple[Array, Array]) -> tuple[Array, Array]:
        _, slot, accepted, _ = place(guesses[1])
        slot = jnp.where(accepted, slot, -1)
        gone = absent | (earlier & (slot[None] == found[:, None])).any(axis=1)
        leaves_at = jnp.where(earlier.T & (slot[None] == slot[:, None]), turn[None], n).min(axis=1)
        repeats = (twins & accepted[None] & (leaves_at[None] >= turn[:, None])).any(axis=1)
        return guesses[1], wanted & gone & ~repeats

    guess = wanted & absent & ~(twins & wanted[None]).any(axis=1)
    start = vary((~guess, guess), like=(rows, found, wanted))
    return lax.while_loop(lambda guesses: (guesses[0] != guesses[1]).any(), correct, start)[1]


def _same(left: Sequence[Array], right: Sequence[Array]) -> Array:
    """Whether two keys, as a row of each array, have the same bits."""
    same = [(_words(a[None]) == _words(b[None])).all() for a, b in zip(left, right, strict=True)]
    return functools.reduce(jnp.logical_and, same)


def _words(rows: Array) -> Array:
    """uint32[n, k]: the bits of each row."""
    if jnp.iscomplexobj(rows):
        rows = jnp.stack([rows.real, rows.imag], axis=-1)
    if jnp.issubdtype(rows.dtype, jnp.floating) or rows.dtype.itemsize > 4:
        rows = lax.bitcast_convert_type(rows, f"uint{8 * min(rows.dtype.itemsize, 4)}")
    return jax.vmap(jnp.ravel)(rows).astype(jnp.uint32)
