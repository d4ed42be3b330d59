"""The steps that `accelerators.py` compiles: cycles of ours and of flashbax, and whole trainers."""

from typing import Any
from unittest import mock

import flashbax
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from compiled import Step, stack
from jax import ShapeDtypeStruct as Spec

import jaxreplay as jxr
from jaxreplay_agents import DQN, OfflineTrainer, OnlineTrainer, QNetwork, make_env

ADDED = 32
DRAWN = 256
KEY = jax.eval_shape(jax.random.key, 0)
FLAG = Spec((), bool)
NUMBER = Spec((), jnp.float32)
CHOICE = Spec((), jnp.int32)
OBS = Spec((17,), jnp.float32)
ACTION = Spec((6,), jnp.float32)
FRAME = Spec((84, 84), jnp.uint8)
VECTORS = {"obs": OBS, "action": ACTION, "next_obs": OBS, "reward": NUMBER, "done": FLAG}
VECTOR_STEP = jxr.Step(OBS, ACTION, NUMBER, OBS, FLAG, FLAG)
ATARI_STEP = jxr.Step(FRAME, CHOICE, NUMBER, FRAME, FLAG, FLAG)
ATARI = jxr.TrajectoryBuffer(
    1_000_000, num_envs=ADDED, view=jxr.NStep(3, history=4), sampler=jxr.Prioritized()
)


def errors(data: Any) -> jax.Array:
    """Returns priorities that depend on the batch."""
    return jnp.abs(
        sum(x.reshape(len(x), -1)[:, 0].astype(float) for x in jax.tree.leaves(data)[-2:])
    )


def ours(buffer: Any, example: Any, *, update: bool = True, added: int = ADDED, **how: Any) -> Step:
    def step(state: Any, inputs: Any) -> Any:
        key, items = inputs
        scored = isinstance(getattr(buffer, "overflow", None), jxr.DropLowest)
        state = buffer.add(state, items, priority=errors(items) if scored else None)
        batch = buffer.sample(state, key, DRAWN, **how)
        if update:
            state = buffer.update_priorities(state, batch.ids, errors(batch.data))
        return state, batch.data

    return Step(step, jax.eval_shape(buffer.init, example), (KEY, stack(example, added)))


def theirs(capacity: int, example: Any, *, tree: str | None, window: int = 0) -> Step:
    """Returns the cycle of flashbax's item buffer or, with a `window`, of its trajectory buffer.

    `tree` names the device whose priority tree it takes. Without one, the buffer is uniform.
    """
    if window:
        example = example._replace(next_obs=None)
        kind = "trajectory"
        sizes = (ADDED, DRAWN, window, 1, window)
        options = {"max_length_time_axis": capacity // ADDED}
    else:
        kind = "item"
        sizes = (capacity, 1, DRAWN)
        options = {"add_batches": True}
    if tree:
        kind = f"prioritised_{kind}"
        options["device"] = tree
    # flashbax gives its accelerators' tree only to a machine that has one.
    with mock.patch("jax.devices", return_value=[mock.Mock(platform=tree)]):
        buffer = getattr(flashbax, f"make_{kind}_buffer")(*sizes, **options)

    def step(state: Any, inputs: Any) -> Any:
        key, items = inputs
        state = buffer.add(state, jax.tree.map(lambda x: x[:, None], items) if window else items)
        batch = buffer.sample(state, key)
        if tree:
            state = buffer.set_priorities(state, batch.indices, errors(batch.experience))
        return state, batch.experience

    return Step(step, jax.eval_shape(buffer.init, example), (KEY, stack(example, ADDED)))


def trainers() -> dict[str, Step]:
    """Returns whole training steps. The first two have the command line's settings on CartPole."""
    network = QNetwork(2, layer_norm=True, dueling=True, value_scale=10.0)
    online = OnlineTrainer(
        DQN(network), jxr.prioritized(400_000), make_env("CartPole-v1"), steps=400_000
    )
    offline = OfflineTrainer(DQN(network, cql_weight=15.0), jxr.uniform(100_000), steps=20_000)
    obs = Spec((4,), jnp.float32)
    log = jax.eval_shape(offline.buffer.init, jxr.Step(obs, CHOICE, NUMBER, obs, FLAG, FLAG))
    runs = jax.eval_shape(online.init, KEY), jax.eval_shape(offline.init, KEY, log)
    return {
        "`train --replay prioritized`": Step(lambda run, _: online.advance(run, 8), runs[0], None),
        "`offline`": Step(lambda run, _: offline.advance(run, 8), runs[1], None),
        "Convolutional DQN on the Atari buffer": atari_dqn().scanned(),
    }


class Convolutions(nn.Module):
    """The network of Mnih et al. (2015)."""

    @nn.compact
    def __call__(self, frames: jax.Array) -> jax.Array:
        x = jnp.moveaxis(frames, 1, -1) / 255
        for channels, size, stride in (32, 8, 4), (64, 4, 2), (64, 3, 1):
            x = nn.relu(nn.Conv(channels, (size, size), stride, "VALID")(x))
        return nn.Dense(18)(nn.relu(nn.Dense(512)(x.reshape(len(x), -1))))


def atari_dqn() -> Step:
    network = Convolutions()
    adam = optax.adam(1e-4)

    def init(key: jax.Array) -> Any:
        params = network.init(key, jnp.zeros((1, 4, 84, 84), jnp.uint8))
        return {"params": params, "target": params, "adam": adam.init(params)}

    def loss(params: Any, target: Any, batch: jxr.Batch) -> Any:
        data = batch.data
        goal = data.reward + data.discount * network.apply(target, data.next_obs).max(axis=1)
        error = goal - (network.apply(params, data.obs) * jax.nn.one_hot(data.action, 18)).sum(1)
        return (batch.importance_weights(0.4) * optax.huber_loss(error)).mean(), jnp.abs(error)

    def step(state: Any, inputs: Any) -> Any:
        replay, learner = state
        key, steps = inputs
        replay = ATARI.add(replay, steps)
        batch = ATARI.sample(replay, key, 32)
        grads, error = jax.grad(loss, has_aux=True)(learner["params"], learner["target"], batch)
        updates, moments = adam.update(grads, learner["adam"])
        params = optax.apply_updates(learner["params"], updates)
        target = optax.incremental_update(params, learner["target"], 0.005)
        learner = {"params": params, "target": target, "adam": moments}
        return (ATARI.update_priorities(replay, batch.ids, error), learner), error.mean()

    state = jax.eval_shape(ATARI.init, ATARI_STEP), jax.eval_shape(init, KEY)
    return Step(step, state, (KEY, stack(ATARI_STEP, ADDED)))
