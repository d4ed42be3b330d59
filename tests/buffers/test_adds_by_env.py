"""`add(env=)` equals a masked add of all environments, wherever it is called."""

import jax
import numpy as np
import pytest
from devices import as_if_on
from helpers import KEY, bits, counts, slow_but
from meshes import FOUR_EXPLICIT, TWO_AUTOMATIC

import jaxreplay as jxr
from jaxreplay._storage.columns import Column

pytestmark = pytest.mark.usefixtures("quick_compile")

ENVS = 4
STEP = jxr.Step(0, 0, 0.0, 0, False, False)
WEIGHTED = {"sampler": jxr.Prioritized()}


def trajectories(num_envs=ENVS):
    view = jxr.NStep(2, history=2)
    return jxr.TrajectoryBuffer(7 * num_envs, num_envs=num_envs, view=view, **WEIGHTED)


def sequences(num_envs=ENVS):
    options = {"length": 3, "period": 2, "priority_from": "last"}
    return jxr.SequenceBuffer(7 * num_envs, num_envs=num_envs, **options, **WEIGHTED)


def script(shapes):
    """Yields an `env`, steps and priorities for each pair of their shapes. Some steps jump."""
    rng, clock = np.random.default_rng(0), 1000 * np.arange(ENVS)
    for env_shape, shape in shapes:
        env = rng.integers(ENVS, size=env_shape)
        obs = np.zeros(shape, int)
        for row, own in np.ndenumerate(np.broadcast_to(env, shape)):
            clock[own] += 1 + (rng.random() < 0.1)
            obs[row] = clock[own]
        yield (
            env,
            jxr.Step(obs, obs, obs / 2, obs + 1, *rng.random((2, *shape)) < 0.1),
            1 + rng.random(shape),
        )


def as_masked_add(env, steps, priority):
    """Returns the arguments of the same add to all environments."""
    mask = np.broadcast_to(env, priority.shape).reshape(-1, 1) == np.arange(ENVS)
    steps, priority = jax.tree.map(
        lambda x: np.tile(np.reshape(x, (-1, 1)), ENVS), (steps, priority)
    )
    return steps, {"mask": mask, "priority": priority}


def observed(buffer, state):
    return bits((buffer.contents(state), buffer.stats(state), buffer.total_weight(state)))


SHAPES = [((), ()), ((), (20,)), ((20,), (20,)), ((1,), (1,)), ((), (0,)), ((0,), (0,))] * 3
BUFFERS = {
    "trajectories": trajectories(),
    "sequences": sequences(),
    "explicit shards": jxr.Sharded(trajectories(1), FOUR_EXPLICIT, "data"),
    "automatic shards": jxr.Sharded(sequences(2), TWO_AUTOMATIC, "data"),
}


@pytest.mark.parametrize("name", slow_but(BUFFERS, "trajectories"))
def test_an_add_by_env_equals_a_masked_add_of_all(name):
    buffer = BUFFERS[name]
    state = masked = buffer.init(STEP)
    for env, steps, priority in script(SHAPES):
        state, receipt = buffer.offer(state, steps, env=env, priority=priority)
        all_steps, options = as_masked_add(env, steps, priority)
        masked, all_receipts = buffer.offer(masked, all_steps, **options)
        assert observed(buffer, state) == observed(buffer, masked)
        ids = jax.device_get(all_receipts.ids).reshape(-1)[options["mask"].ravel()]
        assert receipt.accepted.tolist() == [True] * priority.size
        found = [buffer.get(state, each, fields=["action"]) for each in (receipt.ids, ids)]
        assert bits(found[0]) == bits(found[1])


@pytest.mark.parametrize("make_buffer", slow_but([trajectories, sequences], trajectories))
@pytest.mark.parametrize("storage", slow_but(["device", "host", "disk"], "host"))
def test_a_stateful_joins_the_steps_of_actors_and_nobody_can_tell(make_buffer, storage, tmp_path):
    storages = {"host": jxr.HostStorage(), "disk": jxr.DiskStorage(tmp_path)}
    replay = jxr.Stateful(make_buffer(), STEP, storage=storages.get(storage))
    masked = jxr.Stateful(make_buffer(), STEP)
    shapes = ([((), ())] * 60 + [((), (3,)), ((), (70,))] + [((), ())] * 2) * 2
    for turn, (env, steps, priority) in enumerate(script(shapes)):
        replay.add(steps, env=int(env), priority=priority)
        all_steps, options = as_masked_add(env, steps, priority)
        masked.add(all_steps, env=None, **options)
        if turn % 32 == 31 or turn > 124:
            assert bits(replay.sample(8)) == bits(masked.sample(8))
            assert bits((replay.contents(), replay.stats())) == bits(
                (masked.contents(), masked.stats())
            )


def test_a_step_for_one_env_reads_one_frame_of_the_host_and_not_one_for_each(monkeypatch):
    replay = jxr.Stateful(trajectories(256), STEP, storage=jxr.HostStorage())
    lengths, read = [], Column.read
    monkeypatch.setattr(
        Column, "read", lambda self, slot: lengths.append(len(slot)) or read(self, slot)
    )
    replay.add(STEP, env=200)
    replay.offer(STEP, env=200)
    assert (len(replay), lengths) == (2, [1, 1])


def test_each_buffer_of_a_vmap_may_have_its_own_env():
    buffer = trajectories()
    calls = list(script([((), (5,))] * 3))
    assert len({int(env) for env, _, _ in calls}) > 1

    def add(env, steps, priority):
        return buffer.add(buffer.init(STEP), steps, env=env, priority=priority)

    mapped = jax.vmap(add)(*jax.tree.map(lambda *each: np.stack(each), *calls))
    for i, call in enumerate(calls):
        own = jax.tree.map(lambda leaf, i=i: leaf[i], mapped)
        assert observed(buffer, own) == observed(buffer, add(*call))


@pytest.mark.parametrize("name", slow_but(BUFFERS, "sequences"))
@pytest.mark.parametrize("env", [-1, ENVS, np.uint32(2**32 - 1)])
def test_a_traced_env_that_is_out_of_range_is_counted_and_cuts_nothing(name, env):
    buffer = BUFFERS[name]
    obs = np.arange(3)[:, None] + np.zeros(ENVS, int)
    steps = jxr.Step(obs, obs, 0.0 * obs, obs + 1, obs < 0, obs < 0)
    state = buffer.add(buffer.init(STEP), jax.tree.map(lambda field: field[:2], steps))
    state, receipt = buffer.offer(state, STEP, env=jax.device_put(env))
    state = buffer.add(state, jax.tree.map(lambda field: field[2], steps))
    assert receipt.accepted.tolist() == [False]
    assert counts(buffer.stats(state)) == {"added": 3 * ENVS, "refused_invalid": 1}
    assert bits(buffer.contents(state).data) == bits(
        buffer.contents(buffer.add(buffer.init(STEP), steps)).data
    )


@pytest.mark.parametrize(
    ("steps", "env", "message"),
    [
        (STEP, ENVS, "env is 4, but must be from 0 to 3"),
        (STEP, -1, "env is -1, but must be from 0 to 3"),
        (STEP, True, "but is boolean. Did you mean mask="),
        (STEP, 1.0, "env has dtype float64"),
        (STEP, [0, 1], r"env has shape \(2,\), but must be a scalar"),
        (jax.tree.map(lambda x: np.full((2, ENVS), x), STEP), 0, r"Pass \(\) or \(time,\)"),
    ],
)
def test_a_bad_env_raises_in_the_call_that_passed_it_and_adds_nothing(steps, env, message):
    replay = jxr.Stateful(trajectories(), STEP)
    replay.add(STEP, env=0)  # Later adds like this one take a quicker way.
    with pytest.raises(ValueError, match=message):
        replay.add(steps, env=env)
    assert counts(replay.stats()) == {"added": 1}


def test_a_row_that_is_masked_out_may_have_any_env():
    replay = jxr.Stateful(jxr.SequenceBuffer(8, length=1, num_envs=2), 0)
    for _ in range(2):  # The second add may take a quicker way.
        replay.add(np.array([7, 8]), env=np.array([1, -1]), mask=np.array([True, False]))
    with pytest.raises(ValueError, match=r"env\[1\] is -1"):
        replay.add(np.array([7, 8]), env=np.array([1, -1]), mask=np.array([False, True]))
    assert (replay.contents().trim().data.tolist(), counts(replay.stats())) == (
        [[7], [7]],
        {"added": 2},
    )


@pytest.mark.parametrize("make_buffer", [trajectories, sequences])
def test_steps_by_row_that_wrap_around_write_no_slot_twice_as_a_gpu_requires(make_buffer):
    buffer = make_buffer()
    [(env, steps, priority)] = script([((60,), (60,))])
    all_steps, options = as_masked_add(env, steps, priority)
    expected = observed(buffer, buffer.add(buffer.init(STEP), all_steps, **options))
    with as_if_on("cuda"):
        state = buffer.add(buffer.init(STEP), steps, env=env, priority=priority)
    assert observed(buffer, state) == expected


def test_the_advice_for_another_num_envs_can_be_followed():
    old, new = (
        jxr.SequenceBuffer(12, length=2, num_envs=n, sampler=jxr.LeastUsed()) for n in (2, 3)
    )
    arrays = jxr.saving.to_arrays(old, old.add(old.init(0), np.array([1, 2]), env=1))
    with pytest.raises(ValueError, match=r"jxr\.Mixed can then sample it beside a new one"):
        jxr.saving.from_arrays(arrays, new, 0)
    mixed = jxr.Mixed([new, old])
    states = mixed.add(
        (new.init(0), jxr.saving.from_arrays(arrays, old, 0)), np.array([3, 4]), env=2
    )
    assert sorted(mixed.sample(states, KEY, 2).data.tolist()) == [[1, 2], [3, 4]]


def test_a_buffer_without_environments_takes_no_env():
    with pytest.raises(TypeError, match="but got env="):
        jxr.Stateful(jxr.uniform(4), 0).add(0, env=0)
    sharded = jxr.Sharded(jxr.uniform(4), FOUR_EXPLICIT, "data")
    with pytest.raises(TypeError, match="A Buffer has no env="):
        sharded.add(sharded.init(0), np.arange(4), env=0)


@pytest.mark.parametrize(
    ("old", "new", "can_resize"),
    [
        (sequences(2), sequences(4), False),
        (trajectories(2), trajectories(4), True),
        (sequences(2), jxr.SequenceBuffer(28, length=3, period=2, num_envs=2), True),
        (trajectories(2), jxr.TrajectoryBuffer(14, num_envs=2), False),
    ],
)
def test_resize_is_advised_only_where_it_works(old, new, can_resize):
    state = old.init(STEP)
    with pytest.raises(ValueError, match="Open it with the buffer that wrote it") as on_load:
        jxr.saving.from_arrays(jxr.saving.to_arrays(old, state), new, STEP)
    with pytest.raises(ValueError, match="only in hyperparameters") as on_assignment:
        jxr.Stateful(old, STEP).buffer = new
    assert ["jxr.resize" in str(error.value) for error in (on_load, on_assignment)] == [
        can_resize
    ] * 2
    if can_resize:
        assert new.size(jxr.resize(old, state, new)) == 0
    else:
        with pytest.raises(ValueError, match="resize takes two buffers"):
            jxr.resize(old, state, new)


@pytest.mark.slow
@pytest.mark.parametrize("make_buffer", [trajectories, sequences])
def test_the_id_of_a_step_that_its_own_add_displaced_names_no_step_of_another_source(make_buffer):
    replay = jxr.Stateful(jxr.Mixed([make_buffer(1)] * 2), (STEP, STEP))
    replay.add(STEP, source=1)  # This has the first slot and the first serial number there.
    obs = np.arange(20)
    receipt = replay.offer(jxr.Step(obs, obs, 0.0 * obs, obs + 1, obs < 0, obs < 0), env=0)
    replay.update_priorities(receipt.ids[0], 9.0)
    replay.add(jax.tree.map(lambda field: np.stack([field] * 3), STEP), source=1, env=0)
    assert replay.contents(source=1).priority[0] == 1
    assert not replay.get(receipt.ids[0], fields=[]).valid
