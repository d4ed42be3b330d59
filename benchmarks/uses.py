"""How `take` and `by=Newest()` grow from 2^12 slots to 2^20, and how well a rate limit holds."""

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
            state = buffer.add(carry[0], x[1])
            if method == "update":
                batch = buffer.sample(state, x[0], n)
                return buffer.update_priorities(state, batch.ids, batch.data["reward"]), batch.data
            state, batch = getattr(buffer, method)(state, x[0], n)
            return state, batch.data

        state = full(buffer)
        return Contender(step, (state, buffer.sample(state, jax.random.key(0), n).data))

    return make


def takes() -> Iterator[Result]:
    """Each step also adds 32 rows. Where items leave, it draws as many."""
    samplers = {"LeastUsed": jxr.LeastUsed(), "Prioritized": jxr.Prioritized()}
    for name, sampler in samplers.items():
        keeps = stepping(
            lambda n, s=sampler: jxr.Buffer(n, sampler=s, max_uses=9999), "take", DRAWN
        )
        we, they = growths({"take": keeps, "peer": stepping(jxr.prioritized, "update", DRAWN)})
        yield Result(f"Growth of take, {name}", "times", we, "sample and update", they, 1)
    for preset in (jxr.fifo, jxr.shuffle):
        removes = stepping(lambda n, p=preset: p(n, max_uses=1), "take", ADDED)
        we, they = growths({"take": removes, "peer": stepping(preset, "pop", ADDED)})
        yield Result(f"Growth of take that removes, {preset.__name__}", "times", we, "pop", they, 1)


def newest() -> Iterator[Result]:
    def drawing(by: Any) -> Callable[[int], Contender]:
        def make(size: int) -> Contender:
            buffer, steps = jxr.TrajectoryBuffer(size, num_envs=ENVS), rollout(key, size // ENVS)
            state = buffer.add(buffer.init(jax.tree.map(lambda x: x[0, 0], steps)), steps)

            def step(carry: Any, x: Any) -> Any:
                # The add keeps XLA from drawing once for all steps.
                now = jax.tree.map(lambda field: field[-1], steps)._replace(reward=x[1]["reward"])
                state = buffer.add(carry[0], now)
                return state, buffer.sample(state, x[0], DRAWN, by=by).data

            steps = jax.tree.map(lambda field: jnp.copy(field[-1:]), steps)
            return Contender(step, (state, buffer.sample(state, key, DRAWN).data))

        return make

    key = jax.random.key(0)
    small, large = race({str(n): drawing(jxr.Newest())(n) for n in SIZES}, inputs).values()
    yield Result("Add, and the 256 newest of 2^20 steps", "µs", large, "2^12 steps", small, 2)


def limit() -> Iterator[Result]:
    """Four actors add 1 to 16 rows at a time. A learner draws 1 to 64, 20,000 times."""
    ratio, least, slack = 4, 100, 64
    replay = jxr.Stateful(jxr.uniform(1000), 0, limit=jxr.RateLimit(ratio, least, slack))

    def act(seed: int) -> None:
        rng = random.Random(seed)
        while True:
            replay.add(np.zeros(rng.randint(1, 16), np.int32), timeout=60)

    rng, drawn, worst = random.Random(9), 0, 0
    with ThreadPoolExecutor(4) as threads:
        actors = [threads.submit(act, seed) for seed in range(4)]
        try:
            for _ in range(20_000):
                drawn += len(replay.sample(rng.choice([1, 3, 8, 21, 40, 64]), timeout=60).valid)
                worst = max(worst, abs(ratio * (replay.stats().added - least) - drawn))
        finally:
            replay.close()
    assert all(isinstance(actor.exception(), RuntimeError) for actor in actors)
    yield Result(
        "Largest debt under a rate limit, four actors", "rows", worst, "the slack", slack, 1
    )


def results(only: str = "") -> Iterator[Result]:
    for part in (takes, newest, limit):
        yield from part() if only in part.__name__ else ()


if __name__ == "__main__":
    show(results(*sys.argv[1:]))
