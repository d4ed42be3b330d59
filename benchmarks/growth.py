"""Measures how each preset's cost grows from 2^12 slots to 2^20, beside that of the floor."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from cycle import Methods, floors, vectors
from race import Contender, Result, race, show

import jaxreplay as jxr
from jaxreplay._buffers.snapshot import snapshot_of, state_of

SIZES = (2**12, 2**20)
ADDED = 32
DRAWN = 256
STEPS = 50
PRESETS: dict[str, Callable[[int], jxr.Buffer]] = {
    "uniform": jxr.uniform,
    "prioritized": jxr.prioritized,
    "fifo": jxr.fifo,
    "versioned": lambda capacity: jxr.versioned(capacity, 5),
    "shuffle": jxr.shuffle,
    "reservoir": jxr.reservoir,
    "top_k": jxr.top_k,
    "roulette": jxr.roulette,
    "roulette with a temperature": lambda capacity: jxr.roulette(capacity, temperature=1.0),
}


def inputs(turn: int) -> Any:
    """Returns, for each step, a key, the new items, their score, and the floor's slots.

    Scores rise from step to step, so that `DropLowest` has to take every row.
    """
    keys = jax.random.split(jax.random.key(turn), 3)
    scores = 1 + (turn + jnp.arange(STEPS) / STEPS) / 100
    slots = jax.random.randint(keys[0], (STEPS, DRAWN), 0, max(SIZES))
    return jax.random.split(keys[1], STEPS), vectors(keys[2], STEPS, ADDED), scores, slots


def full(buffer: jxr.Buffer) -> Any:
    """Returns a full state of the buffer.

    It is filled as a uniform buffer and then indexed, since `DropLowest` takes one row at a time.
    """
    items = vectors(jax.random.key(99), buffer.capacity)
    plain = jxr.uniform(buffer.capacity)
    state = plain.add(plain.init(vectors(jax.random.key(0))), items, priority=items["reward"])
    return state_of(buffer._core, snapshot_of(plain._core, state.index), state.stores)


def contender(buffer: jxr.Buffer, state: Any, pops: bool) -> Contender:
    def step(carry: Any, x: Any) -> Any:
        state, _ = carry
        key, items, score, _ = x
        state = buffer.add(state, items, priority=score, key=key)
        if pops:
            state, batch = buffer.pop(state, key, ADDED)
        else:
            batch = buffer.sample(state, key, DRAWN)
            state = buffer.update_priorities(state, batch.ids, batch.data["reward"])
        return state, batch.data

    batch = vectors(jax.random.key(0), ADDED if pops else DRAWN)
    return Contender(step, (jax.tree.map(jnp.copy, state), batch))


def floor_contender(methods: Methods, capacity: int, drawn: int) -> Contender:
    key = jax.random.key(0)

    def step(carry: Any, x: Any) -> Any:
        state, _ = carry
        key, items, _, slots = x
        return methods.draw(methods.add(state, items), key, slots[:drawn] % capacity)

    state = methods.add(methods.init(vectors(key)), vectors(key, capacity))
    return Contender(step, (state, vectors(key, drawn)))


def results(only: str = "") -> Iterator[Result]:
    for name, preset in PRESETS.items():
        if only not in name:
            continue
        states = {size: full(preset(size)) for size in SIZES}
        # A pop from the first two is a draw without replacement, which may scan.
        for pops in (False,) if name in ("uniform", "prioritized") else (False, True):
            contenders = {f"ours {n}": contender(preset(n), states[n], pops) for n in SIZES}
            contenders |= {
                f"floor {i} {n}": floor_contender(methods, n, ADDED if pops else DRAWN)
                for n in SIZES
                for i, methods in enumerate(floors(n, vectors))
            }
            small, large, *floor_times = race(contenders, inputs, rounds=15).values()
            floor_growth = min(floor_times[2:]) / min(floor_times[:2])
            case = f"Growth of {name}: add, {'pop' if pops else 'sample, update'}"
            yield Result(case, "times", large / small, "the floor", floor_growth, 2)


if __name__ == "__main__":
    show(results(*sys.argv[1:]))
