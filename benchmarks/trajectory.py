"""Races flashbax's flat buffers over one-step draws: add 32 environments' steps, sample 256."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import flashbax
import jax
import jax.numpy as jnp
from race import Contender, Result, race, show

import jaxreplay as jxr

CAPACITY = 2**20
ENVS = 32
DRAWN = 256
STEPS = 500


@jax.jit(static_argnums=1)
def rollout(key: jax.Array, time: int) -> jxr.Step:
    """Returns [time, ENVS] steps. One in a hundred ends its episode, and so does the last."""
    values = jax.random.normal(key, (time + 1, ENVS, 25))
    seen = values[..., :17]
    now = values[:-1]
    terminated = now[..., 24] > 2.33
    next_obs = jnp.where(terminated[..., None], -seen[1:], seen[1:])
    truncated = jnp.zeros_like(terminated).at[-1].set(True)
    return jxr.Step(seen[:-1], now[..., 17:23], now[..., 23], next_obs, terminated, truncated)


def inputs(turn: int) -> Any:
    key, draws = jax.random.split(jax.random.key(turn))
    return jax.random.split(draws, STEPS), rollout(key, STEPS)


def errors(data: jxr.Transition) -> jax.Array:
    return jnp.abs(data.reward + data.discount * data.next_obs[:, 0] - data.obs[:, 0])


def flat(step: jxr.Step) -> dict[str, jax.Array]:
    """Returns the step as flashbax stores it, which takes `next_obs` from the next row."""
    return {"obs": step.obs, "action": step.action, "reward": step.reward, "done": step.terminated}


def contender(buffer: Any, stored: Callable[[Any], Any], cycle: Callable[..., Any]) -> Contender:
    """Returns the cycle on a full buffer. It writes each batch out, as if for a network."""
    key = jax.random.key(0)
    steps = stored(rollout(key, CAPACITY // ENVS))
    state = jax.tree.map(jnp.copy, buffer.init(jax.tree.map(lambda rows: rows[0, 0], steps)))
    state, _ = jax.lax.scan(lambda state, step: (buffer.add(state, step), None), state, steps)
    first = jax.tree.map(lambda rows: rows[0], rollout(key, 1))
    _, data = jax.eval_shape(lambda *args: cycle(buffer, *args), state, key, first)
    start = (state, jax.tree.map(jnp.zeros_like, data))
    return Contender(lambda carry, x: cycle(buffer, carry[0], *x), start)


def ours(buffer: jxr.TrajectoryBuffer, state: Any, key: jax.Array, step: jxr.Step) -> Any:
    state = buffer.add(state, step)
    batch = buffer.sample(state, key, DRAWN)
    if isinstance(buffer.sampler, jxr.Prioritized):
        state = buffer.update_priorities(state, batch.ids, errors(batch.data))
    return state, batch.data


def theirs(buffer: Any, state: Any, key: jax.Array, step: jxr.Step) -> Any:
    state = buffer.add(state, flat(step))
    batch = buffer.sample(state, key)
    now, then = batch.experience.first, batch.experience.second
    discount = jnp.where(now["done"], 0, 0.99)
    data = jxr.Transition(now["obs"], now["action"], now["reward"], discount, then["obs"])
    if hasattr(buffer, "set_priorities"):
        state = buffer.set_priorities(state, batch.indices, errors(data))
    return state, data


def windows() -> Iterator[Result]:
    """Times an add of 1,024 environments' steps, with long windows and with short ones."""
    many = 1024 // ENVS

    def steps(turn: int, time: int = 200) -> jxr.Step:
        parts = jax.vmap(rollout, (0, None), 1)(jax.random.split(jax.random.key(turn), many), time)
        return jax.tree.map(lambda rows: rows.reshape(time, many * ENVS, *rows.shape[3:]), parts)

    def adding(view: jxr.Sequences) -> Contender:
        buffer = jxr.TrajectoryBuffer(CAPACITY, num_envs=1024, view=view, sampler=jxr.Prioritized())
        first = steps(99, CAPACITY // 1024)
        state = buffer.init(jax.tree.map(lambda rows: rows[0, 0], first))
        return Contender(buffer.add, buffer.add(state, first))

    views = {"long": jxr.Sequences(80, burn_in=40), "short": jxr.Sequences(2, burn_in=1)}
    long, short = race({name: adding(view) for name, view in views.items()}, steps, 11).values()
    yield Result("Add to 1,024 rings, windows of 120", "µs", long, "windows of 3", short, 1.5)


def cycles() -> Iterator[Result]:
    sizes = {"min_length": ENVS, "sample_batch_size": DRAWN, "add_batch_size": ENVS}
    cases = {
        "uniform": (jxr.Uniform(), flashbax.make_flat_buffer(CAPACITY, **sizes)),
        "prioritized": (
            jxr.Prioritized(),
            flashbax.make_prioritised_flat_buffer(CAPACITY, **sizes, device=jax.default_backend()),
        ),
    }
    for name, (sampler, peer) in cases.items():
        buffer = jxr.TrajectoryBuffer(CAPACITY, num_envs=ENVS, sampler=sampler)
        contenders = {
            "ours": contender(buffer, lambda step: step, ours),
            "peer": contender(peer, flat, theirs),
        }
        our_cost, their_cost = race(contenders, inputs).values()
        limit = 1 / (1.5 if name == "prioritized" else 0.8)
        yield Result(f"Trajectories, {name}, 2^20", "µs", our_cost, "flashbax", their_cost, limit)


def results(only: str = "") -> Iterator[Result]:
    for part in (cycles, windows):
        if only in part.__name__:
            yield from part()


if __name__ == "__main__":
    show(results(*sys.argv[1:]))
