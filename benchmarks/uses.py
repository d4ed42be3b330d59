"""Measures how `take` and `by=Newest()` grow with the capacity, and how a rate limit holds."""

import random
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from growth import ADDED, DRAWN, SIZES, full, inputs
from race import Contender, Result, race, show
from trajectory import ENVS, rollout

import jaxreplay as jxr


def growths(cases: dict[str, Callable[[int], Contender]]) -> list[float]:
    contenders = {f"{name} {size}": make(size) for name, make in cases.items() for size in SIZES}
    times = list(race(contenders, inputs).values())
    return [large / small for small, large in zip(times[::2], times[1::2], strict=True)]


def stepping(
    preset: Callable[[int], jxr.Buffer], method: str, n: int
) -> Callable[[int], Contender]:
    def make(size: int) -> Contender:
        buffer = preset(size)

        def step(carry: Any, x: Any) -> Any:
            state, _ = carry
            key, items, _, _ = x
            state = buffer.add(state, items)
            if method == "update":
                batch = buffer.sample(state, key, n)
                return buffer.update_priorities(state, batch.ids, batch.data["reward"]), batch.data
            state, batch = getattr(buffer, method)(state, key, n)
            return state, batch.data

        state = full(buffer)
        return Contender(step, (state, buffer.sample(state, jax.random.key(0), n).data))

    return make


def takes() -> Iterator[Result]:
    """Measures the growth of `take`. Each step adds 32 rows, and takes as many if they leave."""
    samplers = {"LeastUsed": jxr.LeastUsed(), "Prioritized": jxr.Prioritized()}
    for name, sampler in samplers.items():
        keeps = stepping(
            lambda n, s=sampler: jxr.Buffer(n, sampler=s, max_uses=9999), "take", DRAWN
        )
        our_cost, their_cost = growths(
            {"take": keeps, "peer": stepping(jxr.prioritized, "update", DRAWN)}
        )
        yield Result(
            f"Growth of take, {name}", "times", our_cost, "sample and update", their_cost, 1
        )
    for preset in (jxr.fifo, jxr.shuffle):
        removes = stepping(lambda n, p=preset: p(n, max_uses=1), "take", ADDED)
        our_cost, their_cost = growths({"take": removes, "peer": stepping(preset, "pop", ADDED)})
        yield Result(
            f"Growth of take that removes, {preset.__name__}",
            "times",
            our_cost,
            "pop",
            their_cost,
            1,
        )


def newest() -> Iterator[Result]:
    """Times an add and a draw of the newest steps, in a small buffer and in a large one."""

    def contender(size: int) -> Contender:
        buffer = jxr.TrajectoryBuffer(size, num_envs=ENVS)
        steps = rollout(jax.random.key(0), size // ENVS)
        state = buffer.add(buffer.init(jax.tree.map(lambda x: x[0, 0], steps)), steps)
        last_steps = jax.tree.map(lambda field: jnp.copy(field[-1:]), steps)

        def step(carry: Any, x: Any) -> Any:
            state, _ = carry
            key, items, _, _ = x
            # The add keeps XLA from drawing once for all steps.
            new = jax.tree.map(lambda field: field[-1], last_steps)
            state = buffer.add(state, new._replace(reward=items["reward"]))
            return state, buffer.sample(state, key, DRAWN, by=jxr.Newest()).data

        return Contender(step, (state, buffer.sample(state, jax.random.key(0), DRAWN).data))

    small, large = race({str(size): contender(size) for size in SIZES}, inputs).values()
    yield Result("Add, and the 256 newest of 2^20 steps", "µs", large, "2^12 steps", small, 2)


def limit() -> Iterator[Result]:
    """Measures the largest debt while four actors add, and a learner draws 20,000 times."""
    ratio = 4
    min_size = 100
    slack = 64
    replay = jxr.Stateful(jxr.uniform(1000), 0, limit=jxr.RateLimit(ratio, min_size, slack))

    def act(seed: int) -> None:
        rng = random.Random(seed)
        while True:
            replay.add(np.zeros(rng.randint(1, 16), np.int32), timeout=60)

    rng = random.Random(9)
    drawn = 0
    worst = 0
    with ThreadPoolExecutor(4) as threads:
        actors = [threads.submit(act, seed) for seed in range(4)]
        try:
            for _ in range(20_000):
                drawn += len(replay.sample(rng.choice([1, 3, 8, 21, 40, 64]), timeout=60).valid)
                worst = max(worst, abs(ratio * (replay.stats().added - min_size) - drawn))
        finally:
            replay.close()
    assert all(isinstance(actor.exception(), RuntimeError) for actor in actors)
    yield Result(
        "Largest debt under a rate limit, four actors", "rows", worst, "the slack", slack, 1
    )


def results(only: str = "") -> Iterator[Result]:
    for part in (takes, newest, limit):
        if only in part.__name__:
            yield from part()


if __name__ == "__main__":
    show(results(*sys.argv[1:]))
