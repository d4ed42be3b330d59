"""Races `interop.flashbax` against the same cycle in our own API."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from cycle import vectors
from race import Contender, Result, race, show

import jaxreplay as jxr
from jaxreplay.interop import flashbax as fbx

CAPACITY = 2**20
ENVS = 32
DRAWN = 256
WINDOWS = 64
LENGTH = 16
STEPS = 300
LIMIT = 1.1
PRIORITIZED = jxr.Prioritized(0.6, epsilon=0)


class Methods(NamedTuple):
    """A buffer behind one interface. `draw` samples, and updates any priorities."""

    init: Callable[[Any], Any]
    add: Callable[[Any, Any], Any]  # It takes one step of all environments.
    draw: Callable[[Any, jax.Array], Any]  # (state, key) -> (state, the data of a batch)


def errors(data: Any) -> jax.Array:
    reward = data[0]["reward"] if isinstance(data, tuple) else data["reward"]
    return jnp.abs(reward.reshape(len(reward), -1)[:, 0])


def as_pairs(windows: Any) -> Any:
    return tuple(jax.tree.map(lambda field, at=at: field[:, at], windows) for at in (0, 1))


def with_time_axis(step: Any) -> Any:
    return jax.tree.map(lambda field: field[:, None], step)


def own(buffer: Any, n: int, arrange: Callable[[Any], Any] = lambda data: data) -> Methods:
    def draw(state: Any, key: jax.Array) -> Any:
        batch = buffer.sample(state, key, n)
        data = arrange(batch.data)
        if buffer.sampler == PRIORITIZED:
            state = buffer.update_priorities(state, batch.ids, errors(data))
        return state, data

    return Methods(buffer.init, buffer.add, draw)


def adapted(buffer: Any, arrange: Callable[[Any], Any] = lambda step: step) -> Methods:
    def draw(state: Any, key: jax.Array) -> Any:
        sample = buffer.sample(state, key)
        if hasattr(buffer, "set_priorities"):
            state = buffer.set_priorities(state, sample.indices, errors(sample.experience))
        return state, sample.experience

    return Methods(buffer.init, lambda state, step: buffer.add(state, arrange(step)), draw)


def queues() -> tuple[Methods, Methods]:
    """Returns the adapter's queue and ours. A cycle adds one step, and takes the oldest."""
    length = CAPACITY // ENVS
    adapter = fbx.make_trajectory_queue(length, ENVS, 1, 1)
    fifo = jxr.fifo(length)

    def adapter_draw(state: Any, _: jax.Array) -> Any:
        state, sample = adapter.sample(state)
        return state, sample.experience

    def own_draw(state: Any, _: jax.Array) -> Any:
        state, batch = fifo.pop(state, None, 1, partial=False)
        return state, batch.data

    def own_init(example: Any) -> Any:
        return fifo.init(jax.tree.map(lambda field: jnp.stack([field] * ENVS), example))

    def adapter_add(state: Any, step: Any) -> Any:
        return adapter.add(state, with_time_axis(step))

    return Methods(adapter.init, adapter_add, adapter_draw), Methods(own_init, fifo.add, own_draw)


def mixes() -> tuple[Methods, Methods]:
    """Returns the adapter's mixer and ours, which draw half of a batch from each of two buffers."""
    part = fbx.make_item_buffer(CAPACITY, 1, DRAWN, add_sequences=False, add_batches=True)
    mixer = fbx.make_mixer([part, part], DRAWN, [1, 1])
    own_part = jxr.uniform(CAPACITY)
    mixed = jxr.Mixed([own_part, own_part])

    def both(buffer: Any, draw: Callable[[Any, jax.Array], Any]) -> Methods:
        return Methods(
            lambda example: (buffer.init(example), buffer.init(example)),
            lambda states, step: tuple(buffer.add(state, step) for state in states),
            lambda states, key: (states, draw(states, key)),
        )

    return (
        both(part, lambda states, key: mixer.sample(states, key).experience),
        both(own_part, lambda states, key: mixed.sample(states, key, DRAWN).data),
    )


def cases() -> Iterator[tuple[str, tuple[Methods, Methods]]]:
    for kind, sampler in [("", jxr.Uniform()), ("prioritised_", PRIORITIZED)]:
        name = kind.replace("_", " ")
        items = getattr(fbx, f"make_{kind}item_buffer")(CAPACITY, 1, DRAWN, add_batches=True)
        yield (
            f"{name}item buffer",
            (adapted(items), own(jxr.Buffer(CAPACITY, sampler=sampler), DRAWN)),
        )

        flat = getattr(fbx, f"make_{kind}flat_buffer")(CAPACITY, 1, DRAWN, add_batch_size=ENVS)
        pairs = jxr.SequenceBuffer(CAPACITY, length=2, num_envs=ENVS, sampler=sampler)
        yield f"{name}flat buffer", (adapted(flat), own(pairs, DRAWN, as_pairs))

        make = getattr(fbx, f"make_{kind}trajectory_buffer")
        trajectories = make(ENVS, WINDOWS, LENGTH, 1, LENGTH, max_size=CAPACITY)
        windows = jxr.SequenceBuffer(CAPACITY, length=LENGTH, num_envs=ENVS, sampler=sampler)
        candidates = adapted(trajectories, with_time_axis), own(windows, WINDOWS)
        yield f"{name}trajectory buffer", candidates
    yield "queue", queues()
    yield "mixer", mixes()


def contender(methods: Methods, steps: int) -> Contender:
    """Returns the cycle on a buffer that has had so many steps. It writes each batch out."""

    def start(key: jax.Array) -> Any:
        step = vectors(key, ENVS)
        state = methods.init(vectors(key))
        state = jax.lax.fori_loop(0, steps, lambda _, state: methods.add(state, step), state)
        return methods.draw(state, key)

    def step(carry: Any, x: Any) -> Any:
        state, _ = carry
        key, new = x
        return methods.draw(methods.add(state, new), key)

    return Contender(step, jax.tree.map(jnp.copy, jax.jit(start)(jax.random.key(0))))


def inputs(turn: int) -> Any:
    key, draws = jax.random.split(jax.random.key(turn))
    return jax.random.split(draws, STEPS), vectors(key, STEPS, ENVS)


def results(only: str = "") -> Iterator[Result]:
    for name, (adapter, direct) in cases():
        if only in name:
            steps = CAPACITY // ENVS
            pair = {"adapter": contender(adapter, steps), "own": contender(direct, steps)}
            times = race(pair, inputs, rounds=61)
            case = f"flashbax's {name}, adapted"
            yield Result(case, "µs", times["adapter"], "our own API", times["own"], LIMIT)


if __name__ == "__main__":
    show(results(*sys.argv[1:]))
