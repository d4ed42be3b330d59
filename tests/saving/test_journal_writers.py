"""Two writers of one journal, where locks do not work. No acknowledged item may be lost."""

import contextlib
import errno
import fcntl
import itertools
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import held

import jaxreplay as jxr
from jaxreplay.saving import _claim

pytestmark = pytest.mark.usefixtures("quick_compile")

BUFFER = jxr.fifo(200)


@pytest.fixture(params=["ignored", "refused"])
def path(request, tmp_path, monkeypatch):
    """A journal that holds the item 1, on a file system whose locks are ignored or refused."""

    def flock(*_):
        if request.param == "refused":
            raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* was torn")  # So looks a write that is under way.
        assert append(tmp_path / "journal", 1)
        yield tmp_path / "journal"


def append(path, item):
    """Returns whether the item was acknowledged."""
    with contextlib.suppress(BlockingIOError), jxr.Journal(path) as journal:
        journal.append(BUFFER, BUFFER.add(journal.restore(BUFFER, 0), item))
        return True
    return False


def restored(path):
    with jxr.Journal(path) as journal:
        return held(BUFFER, journal.restore(BUFFER, 0))


def test_the_second_of_two_open_writers_is_refused(path):
    with jxr.Journal(path) as first, jxr.Journal(path) as second:
        state = first.restore(BUFFER, 0)
        first.append(BUFFER, BUFFER.add(state, 2))
        with pytest.raises(BlockingIOError, match="Another writer"):
            second.append(BUFFER, BUFFER.add(state, 3))
    assert restored(path) == [1, 2]


@pytest.mark.parametrize("rivals", [1, 2])
def test_whole_appends_at_any_point_of_another_lose_no_acknowledged_item(path, rivals):
    calls = ["mkdir", "open", "listdir", "scandir", "pread", "pwrite", "fsync", "unlink", "rmdir"]
    items = itertools.count(2)
    acknowledged = [1]
    outcomes = set()

    def attempt():
        item = next(items)
        if succeeded := append(path, item):
            acknowledged.append(item)
        return succeeded

    def interrupted(call):
        def run(*args, **options):
            if next(countdown) == turn:
                outcomes.update(("rival", attempt()) for _ in range(rivals))
            return call(*args, **options)

        return run

    start = path.read_bytes()
    for turn in itertools.count():
        path.write_bytes(start)
        acknowledged[1:] = []
        countdown = itertools.count()
        with pytest.MonkeyPatch.context() as patch:
            for name in calls:
                patch.setattr(os, name, interrupted(getattr(os, name)))
            outcomes.add(("first", attempt()))
        assert set(acknowledged) <= set(restored(path))
        assert len(acknowledged) > 1
        if next(countdown) <= turn:
            break
    assert outcomes >= {("first", True), ("first", False), ("rival", True)}


@pytest.mark.slow
def test_racing_writers_lose_no_acknowledged_item(path):
    with ThreadPoolExecutor(4) as threads:
        outcomes = {item: threads.submit(append, path, item) for item in range(2, 150)}
    acknowledged = {item for item, outcome in outcomes.items() if outcome.result()}
    assert acknowledged
    assert acknowledged <= set(restored(path))


@pytest.mark.parametrize("host", ["this", "another"])
def test_a_killed_writers_claim_holds_nobody_up(path, host):
    ended = subprocess.run([sys.executable, "-c", "import os; print(os.getpid())"], stdout=-1)
    folder = path.with_name(".journal.writing")
    folder.mkdir()
    (folder / f"{_claim._host() if host == 'this' else '0' * 8}-{int(ended.stdout)}-0").touch()
    with path.open("ab") as file:
        file.write(b"JXRF")
        assert append(path, 2)
        # Only a writer on another host may be alive, and then the journal must leave it behind.
        assert os.path.samestat(os.fstat(file.fileno()), path.stat()) == (host == "this")
    assert (restored(path), os.listdir(path.parent)) == ([1, 2], ["journal"])


def test_an_append_to_a_journal_that_was_deleted_is_not_acknowledged(tmp_path):
    with jxr.Journal(tmp_path / "journal") as journal:
        (tmp_path / "journal").unlink()
        with pytest.raises(FileNotFoundError):
            journal.append(BUFFER, BUFFER.add(BUFFER.init(0), 1))
