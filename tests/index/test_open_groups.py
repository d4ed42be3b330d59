"""Open groups give each row the bin and the slot of cases worked by hand."""

import jax
import jax.numpy as jnp
import pytest

from jaxreplay._backend.indexing import NO_INDEX
from jaxreplay._index.open_groups import NewRows, OpenGroups

pytestmark = pytest.mark.usefixtures("quick_compile")

NO_SLOT = 8  # There are two bins, each with slots for two groups of 2.
STALE = -1


@jax.jit
def _join(groups, rows):
    return groups.join(2, rows, is_stale=lambda version: version == STALE)


def join(groups, ids, priority=1.0, version=0):
    ids = jnp.array(ids)
    priority = jnp.broadcast_to(jnp.float32(priority), ids.shape)
    version = jnp.broadcast_to(jnp.int32(version), ids.shape)
    return _join(groups, NewRows(jnp.ones(ids.shape, bool), ids, priority, version))


def open_ids(groups):
    return groups.group[groups.size > 0].tolist()


def test_the_bins_follow_the_worked_example():
    groups, joins = join(OpenGroups.empty(2), [7, 8, 7, 9])
    assert joins.slot.tolist() == [NO_SLOT, 6, NO_SLOT, 2]
    assert joins.finishes.tolist() == [NO_INDEX, NO_INDEX, 0, NO_INDEX]
    assert joins.member_row[joins.is_real].tolist() == [[0, 2]]
    assert open_ids(groups) == [9, 8]

    groups, joins = join(groups, [8])
    assert joins.member_row.tolist() == [[NO_INDEX, 0]]
    assert joins.member_slot.tolist() == [[6, NO_SLOT]]
    assert open_ids(groups) == [9]


def test_a_new_group_does_not_wait_in_the_slots_of_one_that_the_same_add_finishes():
    groups, first = join(OpenGroups.empty(2), [7])
    groups, second = join(groups, [7, 7])  # The second row opens a new group in the same bin.
    assert second.member_slot[0, 0] == first.slot[0] == 2
    assert second.slot.tolist() == [NO_SLOT, 0]


def test_a_group_has_the_highest_priority_and_the_lowest_version_of_its_rows():
    groups, _ = join(OpenGroups.empty(2), [7], priority=5.0, version=4)
    _, joins = join(groups, [7], priority=2.0, version=3)
    assert (joins.priority.item(), joins.version.item()) == (5, 3)


@pytest.mark.parametrize(
    ("versions", "left"),
    [([0, 0, 0], [3, 2]), ([0, STALE, 0], [1, 3]), ([0, 0, STALE], [1, 2])],
    ids=["the oldest group", "a stale group first", "a stale row itself"],
)
def test_when_all_bins_are_taken_a_new_id_drops(versions, left):
    groups, joins = join(OpenGroups.empty(2), [1, 2, 3], version=versions)
    assert open_ids(groups) == left
    assert joins.num_dropped == 1
