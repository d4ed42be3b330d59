"""A checkpoint has no bytes of items that have left, and loading touches only the rows in use."""

import pickle

import jax
import numpy as np
import pytest
from helpers import KEY, bits, slow_but

import jaxreplay as jxr
from jaxreplay._storage import columns, storage

pytestmark = pytest.mark.usefixtures("quick_compile")

SECRET, KEPT = np.int32(0x5EC2E75E), np.int32(0x4B455054)
ITEMS = np.array([KEPT, SECRET, KEPT + 1, SECRET])


def is_secret(item):
    return (item == SECRET).any()


def evicted(buffer, **where):
    return buffer, 0, buffer.evict(buffer.add(buffer.init(0), ITEMS, **where), is_secret)


def popped():
    buffer = jxr.fifo(4, unique=lambda item: item)
    return buffer, 0, buffer.pop(buffer.add(buffer.init(0), ITEMS[1:3] - [0, 1]), None, 1)[0]


def groups():
    """One group has finished and was evicted, one was dropped, and one is still open."""
    buffer = jxr.Grouped(jxr.fifo(4), 2, max_open=3)
    state = buffer.add(buffer.init(0), np.array([SECRET, SECRET, KEPT]), group=[0, 1, 2])
    state = buffer.drop_groups(buffer.add(state, SECRET, group=0), 1)
    return buffer, 0, buffer.evict(state, is_secret)


def steps():
    """The first episode's observations were overwritten, but its step's row was not."""
    buffer = jxr.TrajectoryBuffer(5)
    example = jxr.Step(0, 0, 0.0, 0, False, False)
    state = buffer.init(example)
    for value in SECRET, KEPT, KEPT + 1:
        state = buffer.add(state, jxr.Step(value, value, 0.0, value, True, False))
    return buffer, example, state


def stack():
    buffer = jxr.fifo(4)
    states = jax.vmap(lambda items: buffer.evict(buffer.add(buffer.init(0), items), is_secret))
    return buffer, 0, states(np.stack([ITEMS, ITEMS[::-1]]))


STATES = {
    "evicted": lambda: evicted(jxr.uniform(2000)),
    "popped, with keys": popped,
    "groups": groups,
    "steps": steps,
    "buckets": lambda: evicted(jxr.Bucketed(jxr.fifo(4), 2), bucket=[0, 0, 1, 0]),
    "shards": lambda: evicted(jxr.Sharded(jxr.uniform(4), jax.make_mesh((2,), ("d",)), "d")),
    "stack": stack,
}


def files(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("kind", slow_but(STATES, "evicted", "groups", "steps"))
def test_no_saved_form_has_the_bytes_of_an_item_that_left(kind, tmp_path):
    buffer, example, state = STATES[kind]()
    assert any(SECRET.tobytes() in data for *_, data in bits(state))
    jxr.save(tmp_path / "pure", buffer, state)
    arrays = jxr.saving.to_arrays(buffer, state)
    forms = [files(tmp_path / "pure"), b"".join(data for *_, data in bits(arrays))]
    if kind not in ("shards", "stack"):
        replay = jxr.Stateful(buffer, example)
        replay.state = state
        replay.save(tmp_path / "owned")
        forms.append(files(tmp_path / "owned"))
    for form in forms:
        assert KEPT.tobytes() in form
        assert SECRET.tobytes() not in form


def test_a_stateful_on_the_host_saves_and_pickles_no_bytes_of_a_popped_item(tmp_path):
    replay = jxr.Stateful(jxr.fifo(4), 0, storage=jxr.HostStorage())
    replay.add(np.array([SECRET, KEPT]))
    replay.pop(1)
    replay.save(tmp_path)
    for form in files(tmp_path), pickle.dumps(replay):
        assert KEPT.tobytes() in form
        assert SECRET.tobytes() not in form


@pytest.mark.parametrize("how", ["load", "pickle", "assign"])
def test_restoring_a_few_items_to_the_host_writes_only_their_rows(how, tmp_path, monkeypatch):
    def put(column, slot, rows):
        written.extend(slot.tolist())
        usual(column, slot, rows)

    buffer = jxr.uniform(1000)
    replay = jxr.Stateful(buffer, 0, storage=jxr.HostStorage())
    replay.add(np.arange(1, 33))
    replay.save(tmp_path)
    state = replay.state
    written, usual = [], columns.MemoryColumn.put
    monkeypatch.setattr(columns.MemoryColumn, "put", put)
    monkeypatch.setattr(storage, "HOST_BLOCK_BYTES", 100)
    replay = jxr.Stateful(buffer, 0, storage=jxr.HostStorage()) if how != "pickle" else replay
    if how == "load":
        replay.load(tmp_path)
    elif how == "assign":
        replay.state = state
    else:
        replay = pickle.loads(pickle.dumps(replay))
    assert written == list(range(32))
    assert bits(buffer.sample(replay.state, KEY, 64)) == bits(buffer.sample(state, KEY, 64))
