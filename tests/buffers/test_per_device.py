"""A buffer for each device, under `pmap` and `shard_map`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import bits, slow_but
from jax.sharding import PartitionSpec

import jaxreplay as jxr
from jaxreplay._backend import versions

pytestmark = pytest.mark.usefixtures("quick_compile")

STEP = jxr.Step(0, 0, 0.0, 0, False, False)
KINDS = {
    "prioritized": jxr.prioritized(10, alpha=1),
    "top_k": jxr.top_k(10),
    "trajectories": jxr.TrajectoryBuffer(16, num_envs=2, view=jxr.NStep(2)),
    "sequences": jxr.SequenceBuffer(10, length=2, num_envs=2, sampler=jxr.Prioritized(1)),
}


@pytest.mark.parametrize("kind", slow_but(KINDS, "prioritized"))
def test_under_pmap_each_device_has_the_buffer_that_it_would_have_alone(kind):
    buffer = KINDS[kind]

    def step(state, key, number):
        obs = number + jnp.array([0, 100])
        flags = obs % 5 == 4, obs < 0
        state = buffer.add(state, jxr.Step(obs, obs, obs / 2, obs + 1, *flags), priority=obs / 4)
        batch = buffer.sample(state, key, 4)
        return buffer.update_priorities(state, batch.ids, batch.priority + 1), batch

    numbers = 1000 * np.arange(4, dtype=np.int32)
    keys = np.arange(64, dtype=np.uint32).reshape(8, 4, 2)
    states, mapped = (
        jax.pmap(lambda _: buffer.init(STEP))(numbers),
        jax.pmap(step, donate_argnums=0),
    )
    for turn, key in enumerate(keys):
        states, batches = mapped(states, key, numbers + turn)
    assert len(batches.valid.devices()) == 4
    assert np.all(batches.valid)

    alone = jax.jit(step)
    for device, number in enumerate(numbers):
        state = buffer.init(STEP)
        for turn, key in enumerate(keys):
            state, batch = alone(state, key[device], number + np.int32(turn))
        ours = jax.tree.map(lambda x, at=device: np.asarray(x)[at], (states, batches))
        assert bits(ours) == bits((state, batch))


def test_a_state_made_inside_shard_map_can_be_a_loops_carry_once_it_is_marked_as_varying():
    buffer = jxr.prioritized(4)

    def device(items):
        state = buffer.init(0)
        if versions.in_typed_shard_map():
            state = jax.tree.map(lambda leaf: versions.mark_varying(leaf, ("data",)), state)
        state, _ = jax.lax.scan(lambda state, item: (buffer.add(state, item), None), state, items)
        return buffer.contents(state).data

    mesh, split = jax.sharding.Mesh(jax.devices()[:2], ("data",)), PartitionSpec("data")
    held = jax.jit(versions.shard_map(device, mesh, split, split, check=True))(jnp.arange(12))
    assert held.tolist() == [2, 3, 4, 5, 8, 9, 10, 11]


def test_states_and_extras_from_pmap_are_saved_and_load(tmp_path):
    buffer, items = jxr.prioritized(4), np.arange(12, dtype=np.int32).reshape(4, 3)
    states = jax.pmap(buffer.add)(jax.pmap(buffer.init)(items[:, 0]), items)
    extras = {"doubled": jax.pmap(lambda row: 2 * row)(items), "one": jax.pmap(jnp.sum)(items)}
    jxr.save(tmp_path, buffer, states, extras=extras)
    assert bits(jxr.load(tmp_path, buffer, 0)) == bits(states)
    assert bits(jxr.saving.load_extras(tmp_path, extras)) == bits(extras)
