"""A journal against the live state and a plain list of what was added, and its file's damage."""

import random
import resource
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, bits, counts, filled, held, slow_but

import jaxreplay as jxr
from jaxreplay import saving
from jaxreplay._common import disk

pytestmark = pytest.mark.usefixtures("quick_compile")

FIFO, HEADER = jxr.fifo(5), 28


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs" / "journal"


def write(path, *batches, buffer=FIFO):
    """Restores, then adds and appends each batch. Gives each append's result."""
    with jxr.Journal(path) as journal:
        state, results = journal.restore(buffer, 0), []
        for batch in batches:
            padded = np.resize(batch, 8)
            state = buffer.add(state, padded, mask=np.arange(8) < len(batch))
            results.append(journal.append(buffer, state))
    return results


def restored(path, buffer=FIFO):
    with jxr.Journal(path) as journal:
        return held(buffer, journal.restore(buffer, 0))


def test_empty_exactly_full_and_wrapped_buffers_write_each_item_once(path):
    assert restored(path) == []
    assert write(path, [1, 2, 3], [4, 5]) == [(3, 0), (2, 0)]
    assert restored(path) == [1, 2, 3, 4, 5]
    assert write(path, [6], range(7, 15)) == [(1, 0), (5, 3)]
    size = path.stat().st_size
    with jxr.Journal(path) as journal:
        assert journal.append(FIFO, journal.restore(FIFO, 0)) == (0, 0)
    assert (restored(path), path.stat().st_size) == ([10, 11, 12, 13, 14], size)
    assert saving.summary(path)["records"] == 11


@pytest.mark.slow
@pytest.mark.parametrize(
    "buffer",
    [jxr.top_k(5), jxr.roulette(5), jxr.reservoir(5), jxr.fifo(5, unique=lambda x: x % 7)],
    ids=["top_k", "roulette", "reservoir", "unique"],
)
def test_a_restored_state_is_the_live_one(path, buffer):
    rng, state, seen = random.Random(0), buffer.init(0), set()
    for _ in range(12):
        before = int(buffer.stats(state).added)
        for _ in range(rng.randrange(4)):
            items = np.array(rng.choices(range(60), k=4))
            options = {"priority": items // 3, "version": items % 4, "key": KEY}
            state = buffer.add(state, items, **options)
        now = buffer.contents(state)
        new = set(np.asarray(now.trim().ids.serial).tolist()) - seen
        seen |= new
        with jxr.Journal(path) as journal:
            written, missed = journal.append(buffer, state)
            back = journal.restore(buffer, 0)
        assert (written, written + missed) == (len(new), int(buffer.stats(state).added) - before)
        assert bits(buffer.contents(back)) == bits(now)
        assert counts(buffer.stats(back)) == counts(buffer.stats(state))
        state = rng.choice([state, back])
    assert saving.summary(path)["records"] == len(seen) > 5


def changed_at_random(buffer, state, rng):
    numbers = np.array(rng.choices(range(40), k=3))
    some = buffer.sample(state, jax.random.key(numbers[0]), 3, by=jxr.Uniform()).ids
    match rng.choice(["add", "add", "pop", "take", "evict", "update", "rewrite", "version"]):
        case "add":
            return buffer.add(state, numbers, priority=numbers % 5, version=numbers % 4)
        case "pop":
            return buffer.pop(state, KEY, 1)[0]
        case "take":
            return buffer.take(state, KEY, 2)[0]
        case "evict":
            return buffer.evict(state, some, mask=numbers % 2 == 0)
        case "update":
            return buffer.update_priorities(state, some, numbers / 8)
        case "rewrite" if not buffer.unique:
            return buffer.update_items(state, some, numbers)
    return buffer.set_version(state, numbers[0] % 5)


def all_that_shows(buffer, state):
    stored = buffer.contents(state)
    uses = saving.to_arrays(buffer, state)["table0_uses"]
    return bits((stored, uses, buffer.stats(state)))


CHANGING = {
    "queue": jxr.fifo(6, max_uses=3, max_staleness=2),
    "unique": jxr.top_k(6, sampler=jxr.LeastUsed()),
}


@pytest.mark.parametrize("kind", slow_but(CHANGING, "queue"))
def test_removals_updates_and_uses_are_restored(path, kind):
    buffer, rng = CHANGING[kind], random.Random(0)
    state = buffer.init(0)
    for _ in range(60):
        for _ in range(rng.randrange(4)):
            state = changed_at_random(buffer, state, rng)
        with jxr.Journal(path) as journal:
            journal.append(buffer, state)
        size = path.stat().st_size
        with jxr.Journal(path) as journal:
            back = journal.restore(buffer, 0)
            assert journal.append(buffer, back) == (0, 0)
        assert all_that_shows(buffer, back) == all_that_shows(buffer, state)
        assert path.stat().st_size == size
        state = rng.choice([state, back])
    assert {"popped", "evicted"} <= counts(buffer.stats(state)).keys()


def test_an_update_writes_only_the_items_that_it_changed(path):
    state = filled(FIFO, [1, 2, 3])
    ids = FIFO.contents(state).ids[:2]
    with jxr.Journal(path) as journal:
        journal.append(FIFO, state)
        state = FIFO.update_items(FIFO.update_priorities(state, ids, 5), ids, np.array([1, 20]))
        assert journal.append(FIFO, state) == (0, 0)
    assert (restored(path), saving.summary(path)["records"]) == ([1, 20, 3], 4)


def test_a_state_from_before_a_removal_is_refused(path):
    state = filled(FIFO, [1, 2])
    with jxr.Journal(path) as journal:
        journal.append(FIFO, state)
        journal.append(FIFO, FIFO.pop(state, None, 1)[0])
        with pytest.raises(ValueError, match="Start from restore"):
            journal.append(FIFO, state)
    assert restored(path) == [2]


def test_nested_records_keep_their_bits(path):
    item = {"x": np.array([np.nan, -0.0], jnp.bfloat16), "y": (True, np.zeros(0), np.eye(2).T)}
    state = FIFO.add(FIFO.init(item), item)
    with jxr.Journal(path) as journal:
        journal.append(FIFO, state)
        assert bits(journal.restore(FIFO, item)) == bits(state)


def test_a_last_write_torn_anywhere_is_dropped_with_a_warning(path):
    ends = {0: []}
    for batch in ([1, 2], [3]):
        write(path, batch)
        ends[path.stat().st_size] = restored(path)
    whole, last = path.read_bytes(), sorted(ends)[1]
    for cut in range(1, len(whole), 3):
        # A file may grow before its bytes arrive: first by the header, and then by the payload.
        zeros = bytes((last + HEADER if cut < last + HEADER else len(whole)) - cut)
        for tail in (b"", zeros)[: 1 + (cut > last)]:
            if whole[:cut] + tail == whole:
                continue
            path.write_bytes(whole[:cut] + tail)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                assert restored(path) == ends[max(end for end in ends if end <= cut)]
            assert len(caught) == (path.stat().st_size < cut + len(tail))
            assert all("was torn" in str(warning.message) for warning in caught)
    path.write_bytes(whole[:-1])
    with pytest.warns(RuntimeWarning, match="was torn"):
        assert write(path, [4]) == [(1, 0)]
    assert restored(path) == [1, 2, 4]


def test_finished_appends_that_were_zeroed_are_damage_and_stay_in_the_file(path):
    starts = [len(b"jaxreplay-journal 3\n")]
    for item in range(4):
        write(path, [item])
        starts.append(path.stat().st_size)
    whole = path.read_bytes()
    for start in [*starts[:-1], starts[1] + 5, starts[1] + HEADER + 5]:
        path.write_bytes(bad := whole[:start].ljust(len(whole), b"\0"))
        for read in (jxr.Journal, saving.summary):
            with pytest.raises(ValueError, match="is damaged at byte"):
                read(path)
        assert path.read_bytes() == bad


def test_a_header_is_on_the_disk_before_its_payload(path, monkeypatch):
    write(path, [1])
    before, synced = path.stat().st_size, []
    monkeypatch.setattr(disk, "sync_descriptor", lambda _: synced.append(path.stat().st_size))
    write(path, [2])
    assert synced[-2:] == [before + HEADER, path.stat().st_size]


def test_a_journal_of_format_1_still_opens_with_a_torn_tail_and_goes_on(path):
    path.parent.mkdir()
    with zipfile.ZipFile(Path(__file__).with_name("format_1.zip")) as archive:
        whole = archive.read("journal")
    for tail in (bytes(500), b"JXRF" + bytes(200), b"JX"):
        path.write_bytes(whole + tail)
        with pytest.warns(RuntimeWarning, match="was torn"):
            jxr.Journal(path).close()
        assert (path.read_bytes(), saving.summary(path)["version"]) == (whole, 1)


def test_a_journal_of_format_2_opens(path):
    path.parent.mkdir()
    path.write_bytes(Path(__file__).with_name("format_2.journal").read_bytes())
    assert restored(path) == [2, 3, 4, 5, 6]


def test_a_forked_process_neither_keeps_the_lock_nor_ends_it_nor_writes(path):
    code = """if True:
        import os, sys, jaxreplay as jxr
        def locked():
            try:
                jxr.Journal(sys.argv[1]).close()
            except BlockingIOError:
                return True
            return False
        journal, (started, start), (ended, end) = jxr.Journal(sys.argv[1]), os.pipe(), os.pipe()
        if not (child := os.fork()):
            try:
                journal.restore(jxr.fifo(5), 0)
            except ValueError as error:
                print("fork" in str(error), flush=True)
            os.write(start, b"x"), os.read(ended, 1), os._exit(0)
        os.read(started, 1)
        print(locked()), journal.close(), print(locked())
        os.write(end, b"x"), os.waitpid(child, 0)
    """
    printed = subprocess.check_output([sys.executable, "-c", code, path], text=True, timeout=120)
    assert printed.split() == ["True", "True", "False"]


def test_a_journal_goes_on_while_alpha_is_annealed(path):
    write(path, [1], buffer=jxr.prioritized(5, alpha=1))
    write(path, [2], buffer=jxr.prioritized(5, alpha=0.5))
    assert restored(path, jxr.prioritized(5)) == [1, 2]


def test_an_empty_file_is_called_empty(path):
    jxr.Journal(path).close()
    with pytest.raises(ValueError, match="is empty"):
        saving.summary(path)


def test_damage_to_any_earlier_byte_is_an_error_and_changes_nothing(path):
    write(path, [1, 2])
    earlier = path.stat().st_size
    write(path, [3])
    whole = path.read_bytes()
    for at in range(earlier):
        path.write_bytes(bad := whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        with pytest.raises(
            ValueError, match=r"is damaged at byte|is not a jaxreplay journal|newer"
        ):
            jxr.Journal(path)
        assert path.read_bytes() == bad


def test_a_failed_append_loses_nothing_and_can_be_tried_again(path):
    write(path, [1])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with jxr.Journal(path) as journal:
        state = FIFO.add(journal.restore(FIFO, 0), 2)
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 50, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                journal.append(FIFO, state)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert saving.summary(path)["records"] == 1
        assert journal.append(FIFO, state) == (1, 0)
    assert restored(path) == [1, 2]


def test_a_second_writer_is_refused_until_the_first_closes(path):
    with jxr.Journal(path) as first, pytest.raises(BlockingIOError, match="Another writer"):
        jxr.Journal(path)
    assert write(path, [1]) == [(1, 0)]
    with pytest.raises(ValueError, match="is closed"):
        first.restore(FIFO, 0)


@pytest.mark.parametrize("items", [[1], [7, 8, 9]], ids=["behind", "another run"])
def test_a_state_that_does_not_go_on_from_the_journal_is_refused(path, items):
    write(path, [1, 2])
    with jxr.Journal(path) as journal, pytest.raises(ValueError, match="Start from restore"):
        journal.append(FIFO, filled(FIFO, items))


def test_a_mismatch_or_a_newer_format_is_named(path, monkeypatch):
    write(path, [1])
    with jxr.Journal(path) as journal:
        for buffer, example, message in [
            (FIFO, 0.0, r"holds int32\[\], but the example has float32\[\]"),
            (jxr.fifo(6), 0, "capacity=5, but this one has capacity=6"),
            (jxr.TrajectoryBuffer(5), 0, "not a TrajectoryBuffer. Use save"),
        ]:
            with pytest.raises(ValueError, match=message):
                journal.restore(buffer, example)
    with monkeypatch.context() as later:
        later.setitem(saving._metadata.VERSIONS, "journal", 4)
        write(path.with_name("later"), [1])
    with pytest.raises(ValueError, match="newer jaxreplay"):
        jxr.Journal(path.with_name("later"))
