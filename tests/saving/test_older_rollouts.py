"""Rollouts that were stored before they had a `loss_mask` and `extras` still load.

The archive is from the releases that wrote journal formats 1 and 2. Never write it again.
"""

import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay import saving

pytestmark = pytest.mark.usefixtures("quick_compile")

QUEUE = jxr.fifo(4)
EXAMPLE = jxr.Rollout.example(2, 3)
STORED = jxr.Rollout(
    [[1, 2], [3, 0], [4, 0]],
    [[5, 0, 0], [6, 7, 8], [9, 10, 0]],
    [[-0.5, 0, 0], [-1, -2, -3], [-4, -5, 0]],
    [2, 1, 1],
    [1, 3, 2],
    [1, 0, 0.5],
    [7, 8, 9],
)


@pytest.fixture
def folder(tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("rollouts_of_seven_fields.zip")) as archive:
        archive.extractall(tmp_path)
    return tmp_path


def as_lists(rollouts):
    return jax.tree.map(lambda field: field.tolist(), rollouts)


def test_a_checkpoint_of_older_rollouts_loads(folder):
    state = jxr.load(folder / "with_journal_1/plain", QUEUE, EXAMPLE)
    assert as_lists(QUEUE.contents(state).trim().data) == STORED


@pytest.mark.parametrize("release", ["with_journal_1", "with_journal_2"])
def test_a_journal_of_older_rollouts_is_restored(folder, release):
    with jxr.Journal(folder / release / "plain.journal") as journal:
        state = journal.restore(QUEUE, EXAMPLE)
    assert as_lists(QUEUE.contents(state).trim().data) == STORED


def test_the_arrays_of_older_bucketed_rollouts_load(folder):
    buckets = jxr.Bucketed(QUEUE, 2)
    arrays = dict(np.load(folder / "with_journal_2/bucketed.npz"))
    state = saving.from_arrays(arrays, buckets, EXAMPLE)
    assert as_lists(buckets.contents(state, bucket=1).trim().data) == STORED


def test_an_unfinished_group_of_older_rollouts_loads_and_can_be_finished(folder):
    groups = jxr.Grouped(QUEUE, 2, max_open=2)
    state = jxr.load(folder / "with_journal_2/grouped", groups, EXAMPLE)
    state = groups.add(state, EXAMPLE, group=0)
    pairs = groups.contents(state).trim().data
    first_three = jax.tree.map(lambda field: np.concatenate(field)[:3], pairs)
    assert as_lists(first_three) == STORED


def test_loading_older_rollouts_names_a_field_that_they_lack(folder):
    with pytest.raises(ValueError, match="the example has loss_mask"):
        jxr.load(folder / "with_journal_1/plain", QUEUE, jxr.Rollout.example(2, 3, loss_mask=True))
