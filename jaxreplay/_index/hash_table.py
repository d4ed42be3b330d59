"""A hash table over the slots, which finds the item with a given key."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.cpu import chase, pin
from jaxreplay._backend.indexing import iota, peek, put
from jaxreplay._backend.jit import compiled
from jaxreplay._backend.tiling import Tiling
from jaxreplay._base import random
from jaxreplay._common.pytrees import STATIC, PyTree, register_dataclass
from jaxreplay._index.table import SlotTable
from jaxreplay._storage.stand_ins import Stack
from jaxreplay._storage.storage import Storage

_NEXT, _PREVIOUS = 0, 1


@register_dataclass
@dataclass(frozen=True)
class HashTable:
    """`capacity` circular lists of slots, one for each hash value.

    Node i < capacity is slot i, and node capacity + h heads the list of hash h. A freed slot
    stays in its list, where lookups pass over it, until it is filled again. So removing items
    costs nothing here, and lists hold one slot on average however many items have come and gone.
    """

    links: Array  # int32[2 * capacity, 2]: each node's next and previous one; tiled
    capacity: int = field(metadata=STATIC)

    @classmethod
    def empty(cls, capacity: int) -> "HashTable":
        return cls(_tiling(capacity).tile(jnp.stack([iota(2 * capacity)] * 2, axis=1)), capacity)

    @classmethod
    def of(cls, heads: Array, stored: Array) -> "HashTable":
        """The table over `all_heads`, where bool[capacity] says which slots hold a key."""
        empty, slot = cls.empty(len(stored)), iota(len(stored))
        heads = jnp.where(stored, heads, slot)  # A free slot is its own list.
        heads, slot = lax.sort((heads, slot), num_keys=2)
        first = (heads != jnp.roll(heads, 1)).at[0].set(True)
        last = jnp.roll(first, -1)
        before = jnp.where(first, heads, jnp.roll(slot, 1))
        return empty._join(before, slot, jnp.ones_like(last))._join(
            slot, heads, last & (heads != slot)
        )

    def find(self, table: SlotTable, stored: Storage, keys: PyTree, heads: Array) -> Array:
        """int32[n]: the live slot whose key in `stored` has the same bits, or else `capacity`."""
        fields = jax.tree.leaves(keys)

        def follow(walk: tuple[Array, Array]) -> tuple[Array, Array]:
            node = jnp.where(walk[1], self._read(walk[0])[:, _NEXT], walk[0])
            found = jax.vmap(same_bits)(stored.read_fields(node, tuple(range(len(fields)))), fields)
            return node, (node < self.capacity) & ~(found & table.read(node).live)

        node, _ = stored.while_loop(lambda walk: walk[1].any(), follow, (heads, heads >= 0))
        return jnp.minimum(node, self.capacity)

    def move(self, slot: Array, head: Array) -> "HashTable":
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

    def _join(self, left: Array, right: Array, where: Array) -> "HashTable":
        """Makes neighbours of pairs of nodes. No node may be on the same side of two."""
        links = self.links
        for node, side, neighbour in ((left, _NEXT, right), (right, _PREVIOUS, left)):
            at = _tiling(self.capacity).element(jnp.where(where, node, -1), side)
            links = put(links, at, neighbour, unique=True)
        return HashTable(links, self.capacity)


@compiled("capacity")
def heads_of(keys: PyTree, *, capacity: int) -> Array:
    """int32[n]: the list to which each of a batch of keys belongs."""
    words = jnp.concatenate([_words(rows) for rows in jax.tree.leaves(keys)], axis=1)
    salt = random.scramble(jnp.arange(1, words.shape[1] + 1, dtype=jnp.uint32))
    digest = random.scramble(random.scramble(words) + salt[None]).sum(1, dtype=jnp.uint32)
    return capacity + (digest % capacity).astype(jnp.int32)


def all_heads(keys: Storage) -> Array:
    """int32[*stack, capacity]: that of every slot's key."""
    if isinstance(keys, Stack):
        return jnp.stack([all_heads(member) for member in keys.members])
    return _heads_on_device(keys) if keys.traceable else _heads(keys)


@compiled()
def _heads_on_device(keys: Storage) -> Array:
    return jax.vmap(_heads_on_device)(keys) if keys.stack else _heads(keys)


def _heads(keys: Storage) -> Array:
    # Hashing widens every value to a word, several times over.
    return keys.for_all(lambda *rows: heads_of(rows, capacity=keys.capacity), keys.numbers, 16)


def _tiling(capacity: int) -> Tiling:
    return Tiling.of(2 * capacity, (2,))


def same_bits(left: Sequence[Array], right: Sequence[Array]) -> Array:
    """Whether two keys, each a list of its fields, have the same bits."""
    same = [(_words(a[None]) == _words(b[None])).all() for a, b in zip(left, right, strict=True)]
    return functools.reduce(jnp.logical_and, same)


def _words(rows: Array) -> Array:
    """uint32[n, k]: the bits of each row."""
    if jnp.iscomplexobj(rows):
        rows = jnp.stack([rows.real, rows.imag], axis=-1)
    if jnp.issubdtype(rows.dtype, jnp.floating) or rows.dtype.itemsize > 4:
        rows = lax.bitcast_convert_type(rows, f"uint{8 * min(rows.dtype.itemsize, 4)}")
    return jax.vmap(jnp.ravel)(rows).astype(jnp.uint32)
