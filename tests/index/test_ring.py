"""The ring keeps every slot once, and its items in the order of a plain list."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreplay._index.ring import Ring

pytestmark = pytest.mark.usefixtures("quick_compile")


def item_slots(ring):
    return ring.slot_at(jnp.arange(ring.capacity))[: int(ring.size)].tolist()


def layout(ring):
    """Returns the columns of the tables in the module's docstring."""
    tail, size = ring.extent.tolist()
    return ring.slots.tolist(), tail, size, item_slots(ring)


def test_a_ring_by_age_follows_its_worked_example():
    ring = Ring.empty(5, by_age=True).grow(jnp.int32(4))
    assert layout(ring) == ([0, 1, 2, 3, 4], 4, 4, [0, 1, 2, 3])

    ring = ring.remove_ends(oldest=2)
    assert layout(ring) == ([0, 1, 2, 3, 4], 4, 2, [2, 3])

    assert ring.next_slots(jnp.arange(3)).tolist() == [4, 0, 1]
    ring = ring.grow(jnp.int32(3))
    assert layout(ring) == ([0, 1, 2, 3, 4], 2, 5, [2, 3, 4, 0, 1])

    ring = ring.remove(jnp.array([3]))
    assert layout(ring) == ([2, 4, 0, 1, 3], 4, 4, [2, 4, 0, 1])


def test_any_other_ring_fills_a_gap_with_its_last_item():
    ring = Ring.empty(5, by_age=False).grow(jnp.int32(4)).remove(jnp.array([1]))
    assert layout(ring) == ([0, 3, 2, 1, 4], 3, 3, [0, 3, 2])


@pytest.mark.parametrize(("newest", "left"), [(False, [1, 3, 4]), (True, [0, 1, 3])])
def test_removing_some_slots_near_an_end_keeps_the_others_in_order(newest, left):
    ring = Ring.empty(5, by_age=True).grow(jnp.int32(5))
    end = ring.end_slots(None, 3, newest=newest)
    ring = ring.remove_near_end(end, jnp.array([True, False, True]), newest=newest)
    assert item_slots(ring) == left
    assert sorted(ring.slots.tolist()) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("by_age", [True, False])
def test_random_adds_and_removals_leave_the_items_of_a_plain_list(by_age):
    capacity = 7
    rng = np.random.default_rng(0)
    remove = jax.jit(Ring.remove)
    ring = Ring.empty(capacity, by_age=by_age)
    model = []
    for _ in range(60):
        num_added = int(rng.integers(capacity - len(model) + 1))
        new_slots = ring.next_slots(jnp.arange(capacity))[:num_added].tolist()
        assert not set(new_slots) & set(model)
        model += new_slots
        ring = ring.grow(jnp.int32(num_added))

        leaving = rng.permutation(model)[: rng.integers(4)].astype(int).tolist()
        model = [slot for slot in model if slot not in leaving]
        ring = remove(ring, jnp.array(leaving + [ring.no_slot] * (3 - len(leaving))))

        assert sorted(ring.slots.tolist()) == list(range(capacity))
        assert (item_slots(ring) == model) if by_age else (set(item_slots(ring)) == set(model))

    rebuilt = Ring.of(ring.slot_at(jnp.arange(capacity)), ring.size, by_age=by_age)
    assert item_slots(rebuilt) == item_slots(ring)
