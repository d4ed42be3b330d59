"""Races the recipe in docs/recipes.md against Brax's `UniformSamplingQueue`, when full."""

from collections.abc import Iterator
from typing import Any

import jax
from brax.training.replay_buffers import UniformSamplingQueue
from cycle import vectors
from race import Contender, Result, race, show

import jaxreplay as jxr

CAPACITY = 2**20
ADDED = 128
DRAWN = 256
STEPS = 20
KEY = jax.random.key(0)


def ours() -> Contender:
    buffer = jxr.uniform(CAPACITY)

    def step(carry: Any, x: Any) -> Any:
        state, _ = carry
        key, items = x
        state = buffer.add(state, items)
        return state, buffer.sample(state, key, DRAWN).data

    state = buffer.add(buffer.init(vectors(KEY)), vectors(KEY, CAPACITY))
    return Contender(step, (state, buffer.sample(state, KEY, DRAWN).data))


def brax() -> Contender:
    queue = UniformSamplingQueue(CAPACITY, vectors(KEY), DRAWN)

    def step(carry: Any, x: Any) -> Any:
        state, _ = carry
        _, items = x
        return queue.sample(queue.insert(state, items))

    state = queue.insert(queue.init(jax.random.PRNGKey(0)), vectors(KEY, CAPACITY))
    return Contender(step, queue.sample(state))


def inputs(turn: int) -> Any:
    key, draws = jax.random.split(jax.random.key(turn))
    return jax.random.split(draws, STEPS), vectors(key, STEPS, ADDED)


def results() -> Iterator[Result]:
    times = race({"ours": ours(), "brax": brax()}, inputs, rounds=7)
    yield Result("Uniform, 2^20, add 128", "µs", times["ours"], "Brax's queue", times["brax"], 1)


if __name__ == "__main__":
    show(results())
