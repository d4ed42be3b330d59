"""`SequenceBuffer` beside flashbax's trajectory buffers, and write-back beside a bare scatter."""

import sys
from collections.abc import Iterator
from typing import Any

import flashbax
import jax
import jax.numpy as jnp
from race import Contender, Result, race, show

import jaxreplay as jxr

CAPACITY, ENVS, DRAWN, LENGTH = 2**20, 32, 64, 16
LATENTS, WINDOWS, STEPS_BACK = 2**16, 16, 64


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
        state = buffer.add(carry[0], x[1])
        batch = buffer.sample(state, x[0], DRAWN)
        if isinstance(buffer.sampler, jxr.Prioritized):
            state = buffer.update_priorities(state, batch.ids, errors(batch.data))
        return state, batch.data

    state = buffer.add(buffer.init(jax.tree.map(lambda x: x[0, 0], everything)), everything)
    return Contender(step, (state, buffer.sample(state, jax.random.key(0), DRAWN).data))


def theirs(buffer: Any, everything: Any) -> Contender:
    def add(state: Any, now: Any) -> Any:
        return buffer.add(state, jax.tree.map(lambda field: field[:, None], now))

    def step(carry: Any, x: Any) -> Any:
        state = add(carry[0], x[1])
        batch = buffer.sample(state, x[0])
        if hasattr(buffer, "set_priorities"):
            state = buffer.set_priorities(state, batch.indices, errors(batch.experience))
        return state, batch.experience

    state = buffer.init(jax.tree.map(lambda x: x[0, 0], everything))
    state, _ = jax.lax.scan(lambda state, now: (add(state, now), None), state, everything)
    return Contender(step, (state, buffer.sample(state, jax.random.key(0)).experience))


def cycles() -> Iterator[Result]:
    """Add a step of 32 environments, draw 64 windows of 16, and update their priorities."""
    sizes, room = (ENVS, DRAWN, LENGTH, 1, LENGTH), {"max_length_time_axis": CAPACITY // ENVS}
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
        we, they = race(both, inputs).values()
        yield Result(f"Sequences, {name}, 2^20", "µs", we, "flashbax", they, limit)


def write_back() -> Iterator[Result]:
    """Ours includes `window_ids`. The scatter is given its rows' numbers."""
    buffer, latent = jxr.SequenceBuffer(LATENTS, length=STEPS_BACK), jnp.zeros(1024)
    everything = {"z": jnp.ones((LATENTS, 1, 1024)), "reward": jnp.ones((LATENTS, 1))}
    state, receipt = buffer.offer(buffer.init({"z": latent, "reward": 0.0}), everything)
    starts = receipt.ids[: LATENTS - STEPS_BACK]

    def inputs(turn: int) -> Any:
        place, value = jax.random.split(jax.random.key(turn))
        first = jax.random.randint(place, (20, WINDOWS), 0, len(starts))
        rows = first[..., None] + jnp.arange(STEPS_BACK)[None, None]
        return starts[first], rows, jax.random.normal(value, (20, WINDOWS, STEPS_BACK, 1024))

    def update(state: Any, x: Any) -> Any:
        return buffer.update_items(state, buffer.window_ids(state, x[0]), {"z": x[2]})

    both = {
        "ours": Contender(update, state),
        "bare": Contender(lambda array, x: array.at[x[1]].set(x[2]), everything["z"][:, 0]),
    }
    we, they = race(both, inputs).values()
    yield Result("Write-back of 16 by 64 latents of 4 kB", "µs", we, "a scatter", they, 1.5)


def results(only: str = "") -> Iterator[Result]:
    for part in (cycles, write_back):
        yield from part() if only in part.__name__ else ()


if __name__ == "__main__":
    show(results(*sys.argv[1:]))
