"""`fields=`, and ids of any shape: each gives a part of the batch that there would have been."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import KEY, bits, slow_but
from meshes import FOUR_EXPLICIT, TWO_AUTOMATIC

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")

NUMBERS = np.arange(1, 13)
ITEM = {"a": 0, "b": {"x": 0.0, "y": 0}, "c": 0}
ITEMS = {"a": NUMBERS, "b": {"x": NUMBERS / 2, "y": -NUMBERS}, "c": 10 * NUMBERS}
STEP = jxr.Step(0, 0, 0.0, 0, False, False, extras=0)
STEPS = jxr.Step(NUMBERS, -NUMBERS, NUMBERS / 2, NUMBERS + 1, NUMBERS == 5, NUMBERS == 12, NUMBERS)

# Each has a buffer, and the keywords of its `add` and of its `sample`.
BUFFERS = {
    "plain": (jxr.prioritized(8), {}, {}),
    "sequences": (jxr.SequenceBuffer(8, length=2), {"env": 0}, {}),
    "buckets": (jxr.Bucketed(jxr.uniform(8), 2), {"bucket": NUMBERS % 2}, {"bucket": 1}),
    "groups": (jxr.Grouped(jxr.uniform(8), 2, max_open=2), {"group": NUMBERS // 2}, {}),
    "explicit shards": (jxr.Sharded(jxr.uniform(8), FOUR_EXPLICIT, "data"), {}, {}),
    "automatic shards": (jxr.Sharded(jxr.uniform(8), TWO_AUTOMATIC, "data"), {}, {}),
}


def only(batch, fields):
    if isinstance(batch.data, dict):
        data = {name: field if name in fields else None for name, field in batch.data.items()}
    else:
        data = batch.data._replace(**dict.fromkeys(set(batch.data._fields) - set(fields)))
    return dataclasses.replace(batch, data=data)


def assert_same(batch, expected):
    assert jax.tree.structure(batch) == jax.tree.structure(expected)
    assert bits(batch) == bits(expected)


@pytest.mark.parametrize("name", slow_but(BUFFERS, "plain", "buckets", "explicit shards"))
def test_a_batch_has_only_the_named_fields_and_the_shape_of_its_ids(name):
    buffer, to_add, to_sample = BUFFERS[name]
    state = buffer.add(buffer.init(ITEM), ITEMS, **to_add)
    whole = buffer.sample(state, KEY, (3, 4), **to_sample)
    assert_same(
        buffer.sample(state, KEY, (3, 4), fields=["c", "b"], **to_sample), only(whole, "bc")
    )

    ids, data = jax.device_get((whole.ids, whole.data))
    assert bits(buffer.get(state, whole.ids).data) == bits(data)
    for pick in (np.s_[0], np.s_[1, 2], np.s_[:, :3, None], np.s_[:0]):
        found = buffer.get(state, ids[pick], fields=["a"])
        assert (found.valid.shape, found.ids.shape) == (ids[pick].shape,) * 2
        assert (found.data["b"], bits(found.data["a"])) == (None, bits(data["a"][pick]))
    assert bits(buffer.get(state, ids.reshape(4, 3)).data["c"]) == bits(
        data["c"].reshape(4, 3, *data["c"].shape[2:])
    )


@pytest.mark.parametrize("name", slow_but([*list(BUFFERS)[:4], "mixed"], "mixed"))
def test_a_stateful_gives_the_same_fields_from_the_host_and_the_device(name):
    buffer, to_add, to_sample = BUFFERS.get(name, (jxr.Mixed([jxr.uniform(8)] * 2), {}, {}))
    example = (ITEM, ITEM) if name == "mixed" else ITEM

    def play(storage, fields):
        replay = jxr.Stateful(buffer, example, storage=storage)
        replay.add(ITEMS, **to_add)
        batch = replay.sample((2, 3), fields=fields, **to_sample)
        yield from (batch, replay.get(batch.ids, fields=fields))
        yield replay.get(batch.ids[0, 0], fields=fields)
        for n in range(1, 4):  # The third length is padded.
            yield replay.get(batch.ids.reshape(3, 2)[:n], fields=fields)
        yield next(replay.batches(4, fields=fields, **to_sample))

    for storage in (None, jxr.HostStorage()):
        for batch, whole in zip(play(storage, ["b"]), play(None, None), strict=True):
            assert_same(batch, only(whole, "b"))


HINDSIGHT = jxr.Hindsight(
    lambda obs: obs,
    lambda step, goal: step.reward + step.action + goal,
    relabel_fn=lambda obs, goal: obs + 100 * goal,
    terminated_fn=lambda step, goal: step.next_obs == 101 * goal,
)
VIEWS = {"hindsight": HINDSIGHT, "chunks": jxr.Chunks(3, 2, 0.5), "sequences": jxr.Sequences(3)}


@pytest.mark.parametrize("view", slow_but(VIEWS, "hindsight"))
def test_each_field_of_a_view_is_the_same_when_it_is_read_alone(view):
    buffer = jxr.TrajectoryBuffer(20, view=VIEWS[view])
    state = buffer.add(buffer.init(STEP), STEPS, env=0)
    whole = buffer.sample(state, KEY, 32)
    for field in whole.data._fields:
        assert_same(buffer.sample(state, KEY, 32, fields=[field]), only(whole, [field]))


@pytest.mark.parametrize("storage", [None, jxr.HostStorage()])
def test_no_fields_of_a_single_array_leave_only_the_ids(storage):
    replay = jxr.Stateful(jxr.uniform(4), 0, storage=storage)
    replay.add(7)
    batch = replay.sample(2, fields=[])
    assert (batch.data, replay.get(batch.ids).data.tolist()) == (None, [7, 7])


def test_each_field_is_valid_for_as_long_as_its_own_frames_and_steps_are_stored():
    buffer = jxr.TrajectoryBuffer(7, view=jxr.Chunks(2, history=3, gamma=0.5))
    open_episode = STEPS._replace(terminated=NUMBERS < 0, truncated=NUMBERS < 0)
    state, receipt = buffer.offer(buffer.init(STEP), open_episode, env=0)

    def valid(fields):
        return NUMBERS[buffer.get(state, receipt.ids, fields=fields).valid].tolist()

    assert valid(["extras"]) == [7, 8, 9, 10, 11, 12]
    assert valid(["obs"]) == [9, 10, 11, 12]
    assert valid(["action"]) == valid(["mask"]) == valid(["reward"]) == [7, 8, 9, 10, 11]
    assert valid(["next_obs"]) == [7, 8, 9, 10, 11]  # Its history starts at the step itself.
    assert valid(["obs", "action"]) == valid(None) == [9, 10, 11]


def test_ids_are_equal_only_if_they_are_of_the_same_item():
    buffer = jxr.fifo(2)
    state, old = buffer.offer(buffer.init(0), np.arange(2))
    state, new = buffer.offer(state, np.arange(2), mask=np.array([True, False]))
    stored = buffer.contents(state).ids
    assert (stored == old.ids[::-1]).tolist() == [True, False]  # The second has the same slot.
    assert (stored != new.ids[::-1]).tolist() == [True, False]
    assert new.ids[1] == buffer.get(state, old.ids[0]).ids  # Both are null.
    assert stored != "ids"


@pytest.mark.parametrize(
    ("example", "fields", "message"),
    [
        (ITEM, ["x"], "names 'x', but a batch's data has the fields a, b, c"),
        (ITEM, "a", r"must be a list of names, such as \[\"obs\"\], but is 'a'"),
        (0, ["obs"], "names 'obs', but a batch's data is a single array"),
    ],
)
def test_bad_fields_are_named_in_the_call_that_passed_them(example, fields, message):
    buffer = jxr.uniform(4)
    with pytest.raises(ValueError, match=message):
        buffer.sample(buffer.init(example), KEY, 1, fields=fields)
    with pytest.raises(ValueError, match=message):
        jxr.Stateful(buffer, example).batches(1, fields=fields)
