"""Write-back, uses, sequences, groups, actors and goals copy no store, under any compiler."""

import jax
import jax.numpy as jnp
import pytest
from devices import TARGETS
from helpers import keys, slow_but

import jaxreplay as jxr
from jaxreplay.testing import compile_report

CAPACITY, ENVS = 2**18, 4
RECORD = {"z": jnp.zeros(256), "action": jnp.int32(0), "reward": 0.0, "value": 0.0}
STEP = jxr.Step(jnp.zeros(17), 0, 0.0, jnp.zeros(17), False, False, RECORD)


def refreshed(data):
    return {"z": jnp.tanh(data["z"]), "value": data["reward"]}


def dreamer(buffer, state, key, items):
    state, batch = buffer.take(buffer.add(state, items), key, 8)
    return buffer.update_items(state, buffer.window_ids(state, batch.ids), refreshed(batch.data))


def muzero(buffer, state, key, items):
    state = buffer.add(state, items)
    batch, ids = (batch := buffer.sample(state, key, 8)), buffer.window_ids(state, batch.ids)
    if isinstance(buffer, jxr.TrajectoryBuffer):
        state = buffer.update_items(state, ids, {"extras": refreshed(batch.data.extras)})
        return buffer.update_priorities(state, ids, batch.data.reward)
    state = buffer.update_items(state, ids, refreshed(batch.data))
    return buffer.update_priorities(state, batch.ids, batch.data["reward"][:, 0])


def epochs(buffer, state, key, items):
    where = {"group": items["action"]} if isinstance(buffer, jxr.Grouped) else {}
    state, batch = buffer.take(buffer.add(state, items, **where), key, 8)
    return buffer.update_items(state, batch.ids, refreshed(batch.data))


def dqn(buffer, state, key, items):
    state = buffer.add(state, items)
    batch = buffer.sample(state, key, 8)
    return buffer.update_priorities(state, batch.ids, batch.data.reward)


def one_env(buffer, state, key, items):
    state = buffer.add(state, jax.tree.map(lambda field: field[:1], items))
    batch = buffer.sample(state, key, 8)
    ahead = buffer.shift(state, batch.ids, buffer.steps_left(state, batch.ids) // 2)
    goals = buffer.get(state, ahead, fields=["obs"]).data.obs
    return buffer.update_priorities(state, batch.ids, batch.data.obs.sum(1) + goals.sum(1))


def one_actor(buffer, state, key, items):
    env = jax.random.randint(key, (), 0, ENVS)
    state = buffer.add(state, jax.tree.map(lambda field: field[0], items), env=env)
    return learn(buffer, buffer.add(state, items, env=ENVS - 1 - env), key)


def many_actors(buffer, state, key, items):
    return learn(
        buffer, buffer.add(state, items, env=jax.random.randint(key, (ENVS,), 0, ENVS)), key
    )


def learn(buffer, state, key):
    batch = buffer.sample(state, key, 8)
    if isinstance(buffer, jxr.SequenceBuffer):
        return buffer.update_priorities(state, batch.ids, batch.data["reward"][:, 0])
    ahead = buffer.shift(state, batch.ids, buffer.steps_left(state, batch.ids) // 2)
    goals = buffer.get(state, ahead, fields=["obs"]).data.obs
    errors = (goals - batch.data.obs).sum(axis=(1, 2)) + batch.data.action.sum(axis=1)
    return buffer.update_priorities(state, batch.ids, errors)


def steps(sampler):
    return jxr.TrajectoryBuffer(CAPACITY, num_envs=ENVS, view=jxr.NStep(3), sampler=sampler)


def sequences(sampler):
    return jxr.SequenceBuffer(CAPACITY, length=8, num_envs=ENVS, sampler=sampler)


WINDOWS = {"num_envs": ENVS, "view": jxr.Sequences(6, burn_in=2), "sampler": jxr.Prioritized()}
ONE_ENV = jxr.TrajectoryBuffer(CAPACITY, sampler=jxr.Prioritized())
CHUNKS = jxr.TrajectoryBuffer(CAPACITY, **WINDOWS | {"view": jxr.Chunks(4, history=2)})
CASES = {
    "uniform steps": (steps(jxr.Uniform()), STEP, dqn),
    "prioritized steps": (steps(jxr.Prioritized()), STEP, dqn),
    "one environment's goals": (ONE_ENV, STEP, one_env),
    "one actor's chunks and goals": (CHUNKS, STEP, one_actor),
    "many actors' chunks and goals": (CHUNKS, STEP, many_actors),
    "one actor's sequences": (sequences(jxr.Prioritized()), RECORD, one_actor),
    "many actors' sequences": (sequences(jxr.Prioritized()), RECORD, many_actors),
    "fresh sequences": (sequences(jxr.LeastUsed()), RECORD, dreamer),
    "uniform sequences": (sequences(jxr.Uniform()), RECORD, muzero),
    "prioritized sequences": (sequences(jxr.Prioritized()), RECORD, muzero),
    "windows": (jxr.TrajectoryBuffer(CAPACITY, **WINDOWS), STEP, muzero),
    "epochs": (jxr.shuffle(CAPACITY, sampler=jxr.LeastUsed(), max_uses=3), RECORD, epochs),
    "queue": (jxr.fifo(CAPACITY, max_uses=2), RECORD, epochs),
    "prioritized": (jxr.roulette(CAPACITY, overflow=jxr.Reject(), max_uses=2), RECORD, epochs),
    "groups": (jxr.Grouped(jxr.fifo(CAPACITY, max_uses=2), 2, max_open=512), RECORD, epochs),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", slow_but(CASES, "fresh sequences"))
def test_no_array_of_the_state_is_copied(name, target):
    buffer, example, step = CASES[name]
    items = jax.tree.map(lambda field: jnp.stack([field] * ENVS), example)

    def loop(state, items):
        return jax.lax.scan(
            lambda state, key: (step(buffer, state, key, items), None), state, keys(4)
        )

    report = compile_report(loop, jax.eval_shape(buffer.init, example), items, target=target)
    assert report.copies == {}
    assert report.temporary_bytes < 4 * CAPACITY  # The least that a slot's metadata takes.
