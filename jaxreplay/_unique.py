"""A hash table over the slots, which finds the item with a given key."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay import _random
from jaxreplay._jax import PyTree, iota, peek, put, settle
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

    links: Array  # int32[2 * capacity, 2]: each node's next and previous one

    @classmethod
    def empty(cls, capacity: int) -> "Chains":
        return cls(jnp.stack([iota(2 * capacity)] * 2, axis=1))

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
        after = jnp.where(last, heads, jnp.roll(slot, -1))
        before = jnp.where(first, heads, jnp.roll(slot, 1))
        links = put(empty.links, slot, jnp.stack([after, before], axis=1))
        links = put(links, (jnp.where(first, heads, -1), _NEXT), slot)
        return cls(put(links, (jnp.where(last, heads, -1), _PREVIOUS), slot))

    @property
    def capacity(self) -> int:
        return len(self.links) // 2

    def heads(self, keys: PyTree) -> Array:
        """int32[n]: the list to which each of a batch of keys belongs."""
        words = jnp.concatenate([_words(field) for field in jax.tree.leaves(keys)], axis=1)
        salt = _random.scramble(jnp.arange(1, words.shape[1] + 1, dtype=jnp.uint32))
        digest = _random.scramble(_random.scramble(words) + salt[None]).sum(1, dtype=jnp.uint32)
        return self.capacity + (digest % self.capacity).astype(jnp.int32)

    def find(self, books: Books, stored: Store, keys: PyTree, heads: Array) -> Array:
        """int32[n]: the live slot whose key in `stored` has the same bits, or else `capacity`."""

        def one(key: PyTree, head: Array) -> Array:
            def keep_looking(node: Array) -> Array:
                same = jax.tree.map(
                    lambda row, value: jnp.all(
                        _words(peek(row, node)[None]) == _words(value[None])
                    ),
                    stored,
                    key,
                )
                found = functools.reduce(jnp.logical_and, jax.tree.leaves(same))
                return (node < self.capacity) & ~(found & books.read(node).live)

            def follow(node: Array) -> Array:
                return peek(self.links, node)[_NEXT]

            return jnp.minimum(lax.while_loop(keep_looking, follow, follow(head)), self.capacity)

        return jax.vmap(one)(stored.pack(keys), heads)

    def move(self, slot: Array, head: Array) -> "Chains":
        """Moves one slot to the front of a list; `capacity` moves none."""

        def join(links: Array, left: Array, right: Array) -> Array:
            links = put(links, (jnp.where(slot < self.capacity, left, -1), _NEXT), right)
            return put(links, (jnp.where(slot < self.capacity, right, -1), _PREVIOUS), left)

        after, before = settle(peek(self.links, slot))
        links = join(self.links, before, after)
        first = settle(peek(links, head))[_NEXT]
        return Chains(join(join(links, slot, first), head, slot))


def _words(field: Array) -> Array:
    """uint32[n, k]: the bits of each row."""
    if jnp.iscomplexobj(field):
        field = jnp.stack([field.real, field.imag], axis=-1)
    if jnp.issubdtype(field.dtype, jnp.floating) or field.dtype.itemsize > 4:
        field = lax.bitcast_convert_type(field, f"uint{8 * min(field.dtype.itemsize, 4)}")
    return jax.vmap(jnp.ravel)(field).astype(jnp.uint32)
