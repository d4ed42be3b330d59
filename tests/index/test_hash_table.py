"""The hash table's lists are those of plain Python lists, and it finds only stored keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay._base.count import Count
from jaxreplay._index.entries import Entries
from jaxreplay._index.hash_table import HashTable
from jaxreplay._index.table import SlotTable
from jaxreplay._storage.device import DeviceStorage

pytestmark = pytest.mark.usefixtures("quick_compile")


def lists(table):
    """Returns the slots of each head's list, having checked that its links agree both ways."""
    links = np.asarray(table.links).reshape(-1, 2)
    result = {}
    for head in range(table.capacity, 2 * table.capacity):
        result[head] = []
        previous, node = head, int(links[head, 0])
        while node != head:
            assert links[node, 1] == previous
            result[head].append(node)
            previous, node = node, int(links[node, 0])
        assert links[head, 1] == previous
    return result


def test_the_lists_follow_the_worked_example():
    table = HashTable.empty(3).move(jnp.array([0, 1, 2]), jnp.array([4, 3, 4]))
    assert lists(table) == {3: [1], 4: [2, 0], 5: []}
    table = table.move(jnp.array([2]), jnp.array([3]))
    assert lists(table) == {3: [2, 1], 4: [0], 5: []}


def test_a_search_passes_over_other_keys_and_over_a_freed_slot_with_the_same_key():
    # All three slots are in one list. Slot 2 is at its front, and was freed.
    table = HashTable.empty(3).move(jnp.arange(3), jnp.full(3, 4))
    keys = DeviceStorage.empty(jax.ShapeDtypeStruct((), jnp.int32), 3)
    keys = keys.write(jnp.arange(3), jnp.array([70, 71, 70]))
    zeros = jnp.zeros(3, jnp.int32)
    entries = Entries(Count.of(jnp.array([1, 2, 0])), jnp.zeros(3), zeros, hidden=zeros > 0)
    slots = SlotTable.empty(3, {}).write({}, jnp.arange(3), entries)

    found = table.find(slots, keys, jnp.array([70, 71, 72, 70]), heads=jnp.array([4, 4, 4, 5]))
    assert found.tolist() == [0, 1, table.no_slot, table.no_slot]


def test_moving_a_batch_equals_moving_its_slots_one_after_the_other():
    capacity = 6
    rng = np.random.default_rng(0)
    move = jax.jit(HashTable.move)
    table = HashTable.empty(capacity)
    model = {head: [] for head in range(capacity, 2 * capacity)}
    for _ in range(100):
        # With few heads, neighbours often move together. A slot of `capacity` moves nothing.
        slots = np.minimum(rng.permutation(capacity + 2)[:4], capacity)
        heads = capacity + rng.integers(2, size=4)
        table = move(table, slots.astype(np.int32), heads.astype(np.int32))
        for slot, head in zip(slots.tolist(), heads.tolist(), strict=True):
            if slot < capacity:
                model = {name: [one for one in old if one != slot] for name, old in model.items()}
                model[head].insert(0, slot)
        assert lists(table) == model


def test_a_table_built_from_heads_lists_only_the_stored_slots():
    table = HashTable.of(jnp.array([5, 4, 5, 5]), stored=jnp.array([True, True, False, True]))
    assert lists(table) == {4: [1], 5: [0, 3], 6: [], 7: []}
