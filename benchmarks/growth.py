"""How the cost of each preset's verbs, and of `Stateful.add`, grows with the capacity."""

import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from race import Contender, machine, race

import jaxreplay as jxr

SMALL, LARGE, ROWS, WIDTH, STEPS = 2**12, 2**18, 32, 16, 50
PRESETS = {
    "fifo": jxr.fifo,
    "versioned": lambda capacity: jxr.versioned(capacity, 5),
    "shuffle": jxr.shuffle,
    "reservoir": jxr.reservoir,
    "top_k": jxr.top_k,
    "roulette": jxr.roulette,
    "softmax": lambda capacity: jxr.roulette(capacity, temperature=1.0),
}


def inputs(turn: int) -> Any:
    key, draws = jax.random.split(jax.random.key(turn))
    return jax.random.split(draws, STEPS), jax.random.uniform(key, (STEPS, ROWS, WIDTH))


def add_and_pop(buffer: jxr.Buffer) -> Contender:
    def step(carry: Any, x: Any) -> Any:
        (state, _), (key, items) = carry, x
        state = buffer.add(state, items, priority=items[:, 0], key=key)
        state, batch = buffer.pop(state, key, ROWS // 2)
        return state, batch.data

    key = jax.random.key(buffer.capacity)
    items = jax.random.uniform(key, (buffer.capacity, WIDTH))
    state = buffer.add(buffer.init(items[0]), items, priority=items[:, 0], key=key)
    return Contender(step, (state, jnp.zeros((ROWS // 2, WIDTH))))


def stateful_adds() -> dict[str, float]:
    items = np.ones((ROWS, WIDTH), np.float32)
    buffers = {
        name: jxr.Stateful(jxr.prioritized(capacity), items[0])
        for name, capacity in (("small", SMALL), ("large", LARGE))
    }
    times: dict[str, list[float]] = {name: [] for name in buffers}
    for _ in range(11):
        for name, buffer in buffers.items():
            start = time.perf_counter()
            for _ in range(200):
                buffer.add(items)
            len(buffer)  # Waits for the adds.
            times[name].append((time.perf_counter() - start) / 200 * 1e6)
    return {name: statistics.median(values) for name, values in times.items()}


def report(name: str, times: dict[str, float]) -> None:
    small, large = times["small"], times["large"]
    print(f"{name:14} {small:7.0f} us at 2^12 {large:7.0f} us at 2^18   {large / small:.2f} times")


def main() -> None:
    print(machine())
    report("Stateful.add", stateful_adds())
    for name, preset in PRESETS.items():
        sizes = {"small": add_and_pop(preset(SMALL)), "large": add_and_pop(preset(LARGE))}
        report(name, race(sizes, inputs, rounds=11))


if __name__ == "__main__":
    main()
