"""Races flashbax in two common loops: learning under a condition, and learning before acting."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import flashbax
import jax
import jax.numpy as jnp
from cycle import Case, Methods, contender, errors, ours, theirs
from race import Contender, Result, race, show

import jaxreplay as jxr

CAPACITY = 2**16
MIN_SIZE = 1000


def guarded(methods: Methods, ready: Callable[[Any], jax.Array], case: Case) -> Methods:
    def draw(state: Any, key: jax.Array, slots: jax.Array) -> Any:
        nothing = jax.tree.map(jnp.zeros_like, case.items(key, case.drawn))
        return jax.lax.cond(
            ready(state), lambda s: methods.draw(s, key, slots), lambda s: (s, nothing), state
        )

    return methods._replace(draw=draw)


def masked(buffer: jxr.Buffer, case: Case) -> Methods:
    def draw(state: Any, key: jax.Array, _: jax.Array) -> Any:
        ready = buffer.can_sample(state, MIN_SIZE)
        batch = buffer.sample(state, key, case.drawn)
        state = buffer.update_priorities(state, batch.ids, errors(batch.data), mask=ready)
        return state, batch.data

    return Methods(buffer.init, buffer.add, draw)


def conditions() -> Iterator[Result]:
    for name, make in (("uniform", jxr.uniform), ("prioritized", jxr.prioritized)):
        case = Case(name, name != "uniform", CAPACITY, 1, buffers=(16,), steps=20)
        buffer = make(CAPACITY)
        can_sample = flashbax.make_item_buffer(CAPACITY, MIN_SIZE, 1, add_batches=True).can_sample
        candidates = {
            "cond": guarded(
                ours(case), lambda state, b=buffer: b.can_sample(state, MIN_SIZE), case
            ),
            "peer": guarded(theirs(case), can_sample, case),
        }
        if case.prioritized:
            candidates["mask="] = masked(buffer, case)
        times = race(
            {form: contender(case, each) for form, each in candidates.items()}, case.inputs
        )
        their_cost = times.pop("peer")
        for form, our_cost in times.items():
            yield Result(
                f"16 buffers, {name}, {form}", "µs", our_cost, "flashbax's cond", their_cost, 1
            )


def learning_first() -> Iterator[Result]:
    """Times cycles that add last. Their rows do not depend on the batch: the worst case."""

    def reordered(case: Case, methods: Methods) -> Contender:
        def step(carry: Any, x: Any) -> Any:
            state, _ = carry
            key, new, slots = x
            state, data = methods.draw(state, key, slots)
            return methods.add(state, new), data

        return contender(case, methods)._replace(step=step)

    for name in ("uniform", "prioritized"):
        case = Case(name, name != "uniform", CAPACITY, 1, steps=100)
        both = {"ours": reordered(case, ours(case)), "peer": reordered(case, theirs(case))}
        our_cost, their_cost = race(both, case.inputs).values()
        yield Result(
            f"Learning before acting, {name}, 2^16", "µs", our_cost, "flashbax", their_cost, 1
        )


def results(only: str = "") -> Iterator[Result]:
    for part in (conditions, learning_first):
        if only in part.__name__:
            yield from part()


if __name__ == "__main__":
    show(results(*sys.argv[1:]))
