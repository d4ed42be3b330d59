"""A hash table over the slots, which finds the item with a given key.

It is `capacity` circular lists of slots, one for each hash value. Node i below `capacity` is slot
i, and node `capacity + h` is the *head* of the list of hash h.

A freed slot stays in its list, where lookups pass over it, until it is filled again. So removing
items costs nothing here, and lists hold one slot on average, however many items have come and gone.

With a capacity of 3, the heads are nodes 3, 4 and 5:

                                                  lists
    slots 0, 1, 2 get keys of heads 4, 3, 4       3 > 1 > 3       4 > 2 > 0 > 4    5 > 5
    slot 2 is freed                               the same
    slot 2 gets a key of head 3                   3 > 2 > 1 > 3   4 > 0 > 4        5 > 5
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.barriers import materialize
from jaxreplay._backend.cpu import pointer_jump
from jaxreplay._backend.indexing import NO_INDEX, gather_clip, iota, scatter_drop
from jaxreplay._backend.jit import compiled
from jaxreplay._backend.tiling import Tiling
from jaxreplay._base import random
from jaxreplay._common.pytrees import STATIC, PyTree, register_dataclass
from jaxreplay._index.table import SlotTable
from jaxreplay._storage.stand_ins import StackedStorage
from jaxreplay._storage.storage import Storage

HASHING_GROWTH = 16  # Hashing widens every value to a word, several times over.

_NEXT = 0
_PREVIOUS = 1


class _Search(NamedTuple):
    node: Array  # int32[n]; how far each row has come in its list.
    is_searching: Array  # bool[n]


@register_dataclass
@dataclass(frozen=True)
class HashTable:
    links: Array  # int32[2 * capacity, 2], tiled: each node's next and previous node.
    capacity: int = field(metadata=STATIC)

    @classmethod
    def empty(cls, capacity: int) -> "HashTable":
        """Returns the table in which every node is a list of its own."""
        node = iota(2 * capacity)
        return cls(_link_tiling(capacity).tile(jnp.stack([node, node], axis=1)), capacity)

    @classmethod
    def of(cls, heads: Array, stored: Array) -> "HashTable":
        """Returns the table in which each slot that bool[capacity] marks is in its head's list."""
        table = cls.empty(len(stored))
        slot = iota(len(stored))
        heads = jnp.where(stored, heads, slot)  # A free slot is a list of its own.
        heads, slot = lax.sort((heads, slot), num_keys=2)
        is_first = (heads != jnp.roll(heads, 1)).at[0].set(True)
        is_last = jnp.roll(is_first, -1)
        previous = jnp.where(is_first, heads, jnp.roll(slot, 1))
        table = table._link(previous, slot, where=jnp.ones_like(is_last))
        return table._link(slot, heads, where=is_last & (heads != slot))

    @property
    def no_slot(self) -> int:
        return self.capacity

    def find(self, table: SlotTable, stored_keys: Storage, keys: PyTree, heads: Array) -> Array:
        """Returns int32[n]: the slot of the item whose key has the same bits, or `no_slot`."""
        key_fields = jax.tree.leaves(keys)

        def advance(search: _Search) -> _Search:
            next_node = self._read(search.node)[:, _NEXT]
            node = jnp.where(search.is_searching, next_node, search.node)
            stored_fields = stored_keys.read_fields(node, stored_keys.all_fields)
            has_key = jax.vmap(same_bits)(stored_fields, key_fields)
            is_slot = node < self.capacity  # Otherwise the list has come back to its head.
            is_found = has_key & table.read(node).drawable
            return _Search(node, is_slot & ~is_found)

        all_rows = heads >= 0  # Under `shard_map`, this varies as the heads do.
        start = _Search(heads, all_rows)
        end = stored_keys.while_loop(lambda search: search.is_searching.any(), advance, start)
        return jnp.minimum(end.node, self.no_slot)

    def move(self, slot: Array, head: Array) -> "HashTable":
        """Returns the table with distinct slots moved to the fronts of lists, one after the other.

        A row with `no_slot` moves nothing.
        """
        row = iota(len(slot))
        is_moving = slot < self.no_slot

        def row_of(node: Array) -> Array:
            """Returns the row that moves each node, or `NO_INDEX`."""
            moves_node = is_moving[None] & (slot[None] == node[:, None])
            return jnp.where(moves_node, row[None], NO_INDEX).max(1)

        # Take the slots out of their lists. Neighbours may move too, so whole runs are cut out.
        next_node, previous_node = materialize(self._read(slot)).T
        next_row = row_of(next_node)
        last_row_of_run = pointer_jump(jnp.where(next_row < 0, row, next_row), len(slot))
        node_after_run = gather_clip(next_node, last_row_of_run)
        starts_run = is_moving & (row_of(previous_node) < 0)
        table = self._link(previous_node, node_after_run, where=starts_run)

        # Put each in front of the last earlier row of its new list, or else of that list's front.
        is_same_list = is_moving[None] & (head[None] == head[:, None])
        rows_of_list = jnp.where(is_same_list, row[None], NO_INDEX)
        earlier_row = jnp.where(rows_of_list < row[:, None], rows_of_list, NO_INDEX).max(1)
        old_front = materialize(table._read(head))[:, _NEXT]
        new_next = jnp.where(earlier_row < 0, old_front, gather_clip(slot, earlier_row))
        table = table._link(slot, new_next, where=is_moving)
        is_new_front = is_moving & (rows_of_list.max(1) == row)
        return table._link(head, slot, where=is_new_front)

    def _read(self, node: Array) -> Array:
        return _link_tiling(self.capacity).gather_clip(self.links, node)

    def _link(self, left: Array, right: Array, *, where: Array) -> "HashTable":
        """Makes each `right` node follow its `left` one. No node may be twice on one side."""
        tiling = _link_tiling(self.capacity)
        links = self.links
        for node, side, neighbour in ((left, _NEXT, right), (right, _PREVIOUS, left)):
            element = tiling.element_index(jnp.where(where, node, NO_INDEX), side)
            links = scatter_drop(links, element, neighbour, unique=True)
        return HashTable(links, self.capacity)


@compiled("capacity")
def heads_of(keys: PyTree, *, capacity: int) -> Array:
    """Returns int32[n]: the head of the list to which each of a batch of keys belongs."""
    words = jnp.concatenate([_as_words(field) for field in jax.tree.leaves(keys)], axis=1)
    salt = random.scramble(jnp.arange(1, words.shape[1] + 1, dtype=jnp.uint32))
    digest = random.scramble(random.scramble(words) + salt[None]).sum(1, dtype=jnp.uint32)
    return capacity + (digest % capacity).astype(jnp.int32)


def all_heads(keys: Storage) -> Array:
    """Returns int32[*stack, capacity]: the head of the key in every slot."""
    if isinstance(keys, StackedStorage):
        return jnp.stack([all_heads(member) for member in keys.members])
    return _all_heads_on_device(keys) if keys.traceable else _hash_all_rows(keys)


def same_bits(left: Sequence[Array], right: Sequence[Array]) -> Array:
    """Returns whether two keys, each a list of its fields, have the same bits."""
    pairs = zip(left, right, strict=True)
    field_is_same = [(_as_words(a[None]) == _as_words(b[None])).all() for a, b in pairs]
    return functools.reduce(jnp.logical_and, field_is_same)


@compiled()
def _all_heads_on_device(keys: Storage) -> Array:
    if keys.stack_shape:
        return jax.vmap(_all_heads_on_device)(keys)
    return _hash_all_rows(keys)


def _hash_all_rows(keys: Storage) -> Array:
    def hash_rows(*fields: Array) -> Array:
        return heads_of(fields, capacity=keys.capacity)

    return keys.map_rows(hash_rows, keys.all_fields, HASHING_GROWTH)


def _link_tiling(capacity: int) -> Tiling:
    return Tiling.of(2 * capacity, (2,))


def _as_words(rows: Array) -> Array:
    """Returns uint32[n, k]: the bits of each row."""
    if jnp.iscomplexobj(rows):
        rows = jnp.stack([rows.real, rows.imag], axis=-1)
    if jnp.issubdtype(rows.dtype, jnp.floating) or rows.dtype.itemsize > 4:
        rows = lax.bitcast_convert_type(rows, f"uint{8 * min(rows.dtype.itemsize, 4)}")
    return jax.vmap(jnp.ravel)(rows).astype(jnp.uint32)
