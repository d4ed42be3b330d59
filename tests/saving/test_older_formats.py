"""Cuts and removals in each stored format. Never write the archives again."""

import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import counts, held

import jaxreplay as jxr
from jaxreplay import saving

pytestmark = pytest.mark.usefixtures("quick_compile")

SEQUENCES = jxr.SequenceBuffer(12, length=2, num_envs=2, sampler=jxr.Prioritized())
QUEUE = jxr.versioned(5, 1, unique=True)


def unpacked(name, folder):
    with zipfile.ZipFile(Path(__file__).with_name(name)) as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture
def older(tmp_path):
    return unpacked("format_1_sequences_journal_2.zip", tmp_path)


@pytest.fixture
def newer(tmp_path):
    return unpacked("format_2_sequences_journal_3.zip", tmp_path)


def starts_after_one_more_step(folder):
    """Two environments were given the even and the odd numbers below 14."""
    arrays = dict(np.load(folder / "sequences.npz"))
    results = []
    for state in (
        jxr.load(folder / "sequences", SEQUENCES, 0),
        saving.from_arrays(arrays, SEQUENCES, 0),
    ):
        windows = held(SEQUENCES, SEQUENCES.add(state, np.array([14, 15])))
        assert all(second == first + 2 for first, second in windows)
        results.append([first for first, _ in windows])
    assert results[0] == results[1]
    return results[0]


def test_sequences_of_checkpoint_format_1_open_with_no_cuts(older):
    assert starts_after_one_more_step(older) == list(range(4, 14))


def test_sequences_of_checkpoint_format_2_open_with_their_cuts(newer):
    """The streams were cut after 6 and after 13."""
    assert starts_after_one_more_step(newer) == [4, 5, 7, 8, 9, 10, 11, 12]


def test_to_arrays_has_the_arrays_of_format_1_so_that_orbax_restores_both(older):
    def shapes(arrays):
        return {name: (x.shape, x.dtype) for name, x in arrays.items() if name != "about"}

    now = saving.to_arrays(SEQUENCES, SEQUENCES.init(0))
    assert shapes(now) == shapes(dict(np.load(older / "sequences.npz")))


def test_a_journal_of_format_3_opens(newer):
    """Of 1 to 4, the first was popped. The second was taken, reprioritized and rewritten."""
    buffer = jxr.fifo(5, max_uses=3)
    with jxr.Journal(newer / "journal") as journal:
        state = journal.restore(buffer, 0)
    stored = buffer.contents(state).trim()
    assert (stored.data.tolist(), stored.priority.tolist()) == ([20, 3, 4, 5], [9, 2, 2, 9])
    for _ in range(2):
        state, _ = buffer.take(state, None, 2)
    assert held(buffer, state) == [3, 4, 5]


def test_journal_format_2_brings_back_removed_items_unless_stale_or_duplicate(older):
    """Of 1 to 4, three were popped. Then 1 was added again, and 2 would have become stale."""
    before = (older / "journal").read_bytes()
    with jxr.Journal(older / "journal") as journal:
        state = journal.restore(QUEUE, 0)
    assert held(QUEUE, state) == [3, 4, 1]
    assert counts(QUEUE.stats(state)) == {"added": 5, "evicted": 2}
    assert (older / "journal").read_bytes() == before


def test_an_append_migrates_a_journal_of_format_2_and_keeps_its_records(older):
    path = older / "journal"
    path.chmod(0o640)
    link = older / "link"
    link.symlink_to(path)
    names = sorted(os.listdir(older))
    with jxr.Journal(link) as journal:
        state, _ = QUEUE.pop(journal.restore(QUEUE, 0), None, 1)
        assert journal.append(QUEUE, state) == (0, 0)
        with pytest.raises(BlockingIOError):
            jxr.Journal(path)
        assert journal.append(QUEUE, QUEUE.add(state, 7)) == (1, 0)
    with jxr.Journal(path) as journal:
        assert held(QUEUE, journal.restore(QUEUE, 0)) == [4, 1, 7]
    summary = saving.summary(path)
    assert (summary["version"], summary["appends"], summary["records"]) == (3, 4, 6)
    assert (path.stat().st_mode & 0o777, link.is_symlink()) == (0o640, True)
    assert sorted(os.listdir(older)) == names


def test_an_append_migrates_a_journal_of_format_1(tmp_path):
    path = unpacked("format_1.zip", tmp_path) / "journal"
    buffer = jxr.prioritized(4, alpha=1, epsilon=0, unique=lambda item: item["id"] % 10)
    example = {"id": 0, "half": np.zeros(2, "bfloat16")}
    with jxr.Journal(path) as journal:
        state = buffer.evict(journal.restore(buffer, example), lambda item: item["id"] == 3)
        journal.append(buffer, state)
    with jxr.Journal(path) as journal:
        stored = buffer.contents(journal.restore(buffer, example)).trim()
    assert (stored.data["id"].tolist(), stored.priority.tolist()) == ([2, 4, 5], [3, 5, 6])
    assert saving.summary(path)["version"] == 3


@pytest.mark.parametrize("step", ["pwrite", "fsync", "replace"])
def test_a_migration_that_fails_leaves_the_older_journal_as_it_was(older, monkeypatch, step):
    def fail(*_):
        raise OSError("The disk is full")

    path = older / "journal"
    before = path.read_bytes(), sorted(os.listdir(older))
    with jxr.Journal(path) as journal:
        state = QUEUE.add(journal.restore(QUEUE, 0), 7)
        with monkeypatch.context() as full:
            full.setattr(Path if step == "replace" else os, step, fail)
            with pytest.raises(OSError, match="The disk is full"):
                journal.append(QUEUE, state)
        assert (path.read_bytes(), sorted(os.listdir(older))) == before
        assert journal.append(QUEUE, state) == (1, 0)
        assert held(QUEUE, journal.restore(QUEUE, 0)) == [3, 4, 1, 7]
