"""Buffers under JAX's stricter settings, and on other devices than the default one."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, bits, held, slow_but
from jax.sharding import PartitionSpec as P

import jaxreplay as jxr
from jaxreplay._backend.versions import shard_map

pytestmark = pytest.mark.usefixtures("quick_compile")

STEP = jxr.Step(np.uint8(0), 0, 0.0, np.uint8(0), False, False)
STEPS = jxr.Step(
    *(np.zeros(4, np.asarray(field).dtype) for field in STEP[:4]), *np.ones((2, 4), bool)
)


def mesh():
    return jax.make_mesh((2,), ("data",))


KINDS = {
    "prioritized": lambda: jxr.prioritized(8),
    "top_k": lambda: jxr.roulette(8, temperature=1, unique=True, max_staleness=2),
    "reservoir": lambda: jxr.reservoir(8),
    "trajectories": lambda: jxr.TrajectoryBuffer(32, num_envs=4, view=jxr.NStep(2, history=2)),
    "sequences": lambda: jxr.SequenceBuffer(32, length=1, num_envs=4),
    "groups": lambda: jxr.Grouped(jxr.prioritized(8, max_staleness=2), 2, max_open=2),
    "buckets": lambda: jxr.Bucketed(jxr.prioritized(8), 2),
    "shards": lambda: jxr.Sharded(jxr.prioritized(8), mesh(), "data"),
}


def through_arrays(buffer, state):
    return jxr.saving.from_arrays(jxr.saving.to_arrays(buffer, state), buffer, STEP)


def results_of_every_method(buffer, place, reload):
    where = {"bucket": 1} if isinstance(buffer, jxr.Bucketed) else {}
    route = {"group": 0} if isinstance(buffer, jxr.Grouped) else where
    has_streams = isinstance(buffer, jxr.TrajectoryBuffer | jxr.SequenceBuffer)
    priority = place(np.float32([1, 2, 3, 4]))
    state = buffer.add(buffer.init(STEP), place(STEPS), priority=priority, key=KEY, **route)
    batch = buffer.sample(buffer.set_version(state, 1), KEY, 4, **where)
    state = buffer.reweigh(buffer.update_priorities(state, place(batch.ids), priority))
    if has_streams:
        state = buffer.end_episodes(state)
    else:
        state = buffer.evict(state, lambda step: (step.reward > 0).any())
    if isinstance(buffer, jxr.Grouped):
        state = buffer.drop_groups(state, 0)
    if not has_streams and not isinstance(buffer, jxr.Sharded):
        state, _ = buffer.pop(state, KEY, 1, **where)
    state = reload(buffer, state)
    added = buffer.stats(state).added
    facts = buffer.size(state), buffer.can_sample(state), added.astype(jnp.float32), added + 1 > 2
    got = buffer.get(state, place(batch.ids)), buffer.contents(state, **where)
    return batch, batch.importance_weights(0.5), facts, got


def every_method(buffer, place=lambda rows: rows):
    return bits(results_of_every_method(buffer, place, through_arrays))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "shards"])
def test_every_method_works_under_disable_jit(kind):
    with jax.disable_jit():
        op_by_op = every_method(KINDS[kind]())
    assert op_by_op == every_method(KINDS[kind]())


def test_saving_and_pickling_work_under_disable_jit(tmp_path):
    replay = jxr.Stateful(jxr.prioritized(4), 0)
    replay.add(7)
    state = replay.state
    with jax.disable_jit():
        jxr.save(tmp_path, replay.buffer, state)
        assert pickle.dumps(replay)
    assert held(replay.buffer, jxr.load(tmp_path, replay.buffer, 0)) == [7]


@pytest.mark.parametrize("kind", slow_but([kind for kind in KINDS if kind != "shards"], "groups"))
def test_every_method_works_in_a_users_own_shard_map(kind):
    def results(differs):
        def place(rows):
            return jax.tree.map(lambda field: jnp.where(differs[0], field, field), rows)

        found = results_of_every_method(KINDS[kind](), place, lambda _, state: state)
        return jax.tree.map(lambda field: field[None], found)

    devices = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    mapped = shard_map(results, devices, P("data"), P("data"), check=True)
    second = jax.tree.map(lambda field: field[1:], jax.jit(mapped)(np.array([False, True])))
    assert bits(second) == bits(jax.jit(results)(np.array([True])))


@pytest.mark.parametrize("kind", slow_but(KINDS, "prioritized"))
def test_strict_dtype_promotion_changes_nothing(kind):
    with jax.numpy_dtype_promotion("strict"):
        strict = every_method(KINDS[kind]())
    assert strict == every_method(KINDS[kind]())


def test_strict_dtype_promotion_changes_nothing_for_a_mix_a_tree_or_stateful():
    with jax.numpy_dtype_promotion("strict"):
        replay, tree = jxr.Stateful(jxr.uniform(4), 0), jxr.SegmentTree(3)
        replay.add(7)
        mixed, states = jxr.Mixed([replay.buffer] * 2), (replay.state,) * 2
        batch = mixed.sample(states, KEY, 2)
        assert (batch.data.tolist(), batch.importance_weights(1).tolist()) == ([7, 7], [1, 1])
        assert (mixed.size(states), mixed.can_sample(states)) == (2, True)
        assert tree.search(tree.set(tree.init(), [1], [2.0]), 1.0) == 1
        assert jxr.Rollout.example(2, 2).prompt_mask.tolist() == [False, False]


@pytest.mark.parametrize("kind", slow_but(KINDS, "prioritized"))
def test_rows_may_be_split_over_a_mesh_with_explicit_axes(kind):
    def place(rows):
        return jax.device_put(rows, jax.NamedSharding(mesh(), P("data")))

    assert every_method(KINDS[kind](), place) == every_method(KINDS[kind]())


@pytest.mark.parametrize("how", ["default_device", "assignment", "neither"])
def test_stateful_stays_on_its_device_wherever_its_rows_are(how):
    first, second, third = jax.devices()[:3]
    with jax.default_device(second if how == "default_device" else None):
        replay = jxr.Stateful(jxr.prioritized(8), 0)
    if how == "assignment":
        replay.state = jax.device_put(replay.state, second)
    replay.state = jax.device_get(replay.state)
    replay.add(1)
    replay.add(jax.device_put(np.int32(2), third))
    with jax.default_device(third):
        replay.add(3)
    ids = jax.device_put(replay.sample(2).ids, third)
    replay.update_priorities(ids, 1.0)
    results = jax.tree.leaves((replay.state, replay.get(ids), replay.sample(2), replay.contents()))
    assert {leaf.device for leaf in results} == {first if how == "neither" else second}
    assert held(replay.buffer, replay.state) == [1, 2, 3]


def test_rows_from_a_mesh_leave_the_batches_of_stateful_free_to_go_there():
    replay, split = jxr.Stateful(jxr.uniform(4), 0), jax.NamedSharding(mesh(), P("data"))
    replay.add(rows := jax.device_put(np.int32([5, 5]), split))
    assert jax.jit(lambda a, b: a.sum() + b.sum())(replay.sample(2).data, rows) == 20
