"""Races `SequenceBuffer` against flashbax's, and its write-back against a bare scatter."""

import sys
from collections.abc import Iterator
from typing import Any

import flashbax
import jax
import jax.numpy as jnp
from race import Contender, Result, race, show

import jaxreplay as jxr

CAPACITY = 2**20
ENVS = 32
DRAWN = 64
LENGTH = 16
LATENTS = 2**16
WINDOWS = 16
STEPS_BACK = 64


@jax.jit(static_argnums=1)
def records(key: jax.Array, time: int) -> dict[str, jax.Array]:
    values = jax.random.normal(key, (time, ENVS, 25))
    fields = values[..., :17], values[..., 17:23], values[..., 23], values[..., 24] > 2
    return dict(zip(("obs", "action", "reward", "done"), fields, strict=True))


def inputs(turn: int) -> Any:
    key, draws = jax.random.split(jax.random.key(turn))
    return jax.random.split(draws, 300), records(key, 300)


def errors(data: Any) -> jax.Array:
    return jnp.abs(data["reward"][:, 0] + data["obs"][:, -1, 0])


def ours(buffer: jxr.SequenceBuffer, everything: Any) -> Contender:
    def step(carry: Any, x: Any) -> Any:
        state, _ = carry
        key, new = x
        state = buffer.add(state, new)
        batch = buffer.sample(state, key, DRAWN)
        if isinstance(buffer.sampler, jxr.Prioritized):
            state = buffer.update_priorities(state, batch.ids, errors(batch.data))
        return state, batch.data

    state = buffer.add(buffer.init(jax.tree.map(lambda x: x[0, 0], everything)), everything)
    return Contender(step, (state, buffer.sample(state, jax.random.key(0), DRAWN).data))


def theirs(buffer: Any, everything: Any) -> Contender:
    def add(state: Any, now: Any) -> Any:
        return buffer.add(state, jax.tree.map(lambda field: field[:, None], now))

    def step(carry: Any, x: Any) -> Any:
        state, _ = carry
        key, new = x
        state = add(state, new)
        batch = buffer.sample(state, key)
        if hasattr(buffer, "set_priorities"):
            state = buffer.set_priorities(state, batch.indices, errors(batch.experience))
        return state, batch.experience

    state = buffer.init(jax.tree.map(lambda x: x[0, 0], everything))
    state, _ = jax.lax.scan(lambda state, now: (add(state, now), None), state, everything)
    return Contender(step, (state, buffer.sample(state, jax.random.key(0)).experience))


def cycles() -> Iterator[Result]:
    """Times the cycle that adds a step of 32 environments, draws 64 windows and updates them."""
    sizes = (ENVS, DRAWN, LENGTH, 1, LENGTH)
    room = {"max_length_time_axis": CAPACITY // ENVS}
    weighted = flashbax.make_prioritised_trajectory_buffer
    cases = {
        "uniform": (jxr.Uniform(), flashbax.make_trajectory_buffer(*sizes, **room), 1.0),
        "prioritized": (
            jxr.Prioritized(),
            weighted(*sizes, **room, device=jax.default_backend()),
            0.5,
        ),
    }
    everything = records(jax.random.key(0), CAPACITY // ENVS)
    for name, (sampler, peer, limit) in cases.items():
        buffer = jxr.SequenceBuffer(CAPACITY, length=LENGTH, num_envs=ENVS, sampler=sampler)
        both = {"ours": ours(buffer, everything), "peer": theirs(peer, everything)}
        our_cost, their_cost = race(both, inputs).values()
        yield Result(f"Sequences, {name}, 2^20", "µs", our_cost, "flashbax", their_cost, limit)


def write_back() -> Iterator[Result]:
    """Times `update_items` with `window_ids`, against a scatter that is given its rows' numbers."""
    buffer = jxr.SequenceBuffer(LATENTS, length=STEPS_BACK)
    latent = jnp.zeros(1024)
    everything = {"z": jnp.ones((LATENTS, 1, 1024)), "reward": jnp.ones((LATENTS, 1))}
    state, receipt = buffer.offer(buffer.init({"z": latent, "reward": 0.0}), everything)
    starts = receipt.ids[: LATENTS - STEPS_BACK]

    def inputs(turn: int) -> Any:
        place, value = jax.random.split(jax.random.key(turn))
        first = jax.random.randint(place, (20, WINDOWS), 0, len(starts))
        rows = first[..., None] + jnp.arange(STEPS_BACK)[None, None]
        return starts[first], rows, jax.random.normal(value, (20, WINDOWS, STEPS_BACK, 1024))

    def update(state: Any, x: Any) -> Any:
        ids, _, latents = x
        return buffer.update_items(state, buffer.window_ids(state, ids), {"z": latents})

    def scatter(array: jax.Array, x: Any) -> jax.Array:
        _, rows, latents = x
        return array.at[rows].set(latents)

    both = {
        "ours": Contender(update, state),
        "bare": Contender(scatter, everything["z"][:, 0]),
    }
    our_cost, their_cost = race(both, inputs).values()
    yield Result(
        "Write-back of 16 by 64 latents of 4 kB", "µs", our_cost, "a scatter", their_cost, 1.5
    )


def results(only: str = "") -> Iterator[Result]:
    for part in (cycles, write_back):
        if only in part.__name__:
            yield from part()


if __name__ == "__main__":
    show(results(*sys.argv[1:]))
