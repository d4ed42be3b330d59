"""Two common loops: learning under a condition in a `vmap`, and learning before acting."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import flashbax
import jax
import jax.numpy as jnp
from cycle import Case, Player, contender, errors, ours, theirs
from race import Contender, Result, race, show

import jaxreplay as jxr

CAPACITY, LEAST = 2**16, 1000


def guarded(player: Player, ready: Callable[[Any], jax.Array], case: Case) -> Player:
    def rest(state: Any, key: jax.Array, slots: jax.Array) -> Any:
        nothing = jax.tree.map(jnp.zeros_like, case.items(key, case.drawn))
        return jax.lax.cond(
            ready(state), lambda s: player.rest(s, key, slots), lambda s: (s, nothing), state
        )

    return player._replace(rest=rest)


def masked(buffer: jxr.Buffer, case: Case) -> Player:
    def rest(state: Any, key: jax.Array, _: jax.Array) -> Any:
        ready, batch = buffer.can_sample(state, LEAST), buffer.sample(state, key, case.drawn)
        return buffer.update_priorities(
            state, batch.ids, errors(batch.data), mask=ready
        ), batch.data

    return Player(buffer.init, buffer.add, rest)


def conditions() -> Iterator[Result]:
    for name, make in (("uniform", jxr.uniform), ("prioritized", jxr.prioritized)):
        case, buffer = (
            Case(name, name != "uniform", CAPACITY, 1, buffers=(16,), steps=20),
            make(CAPACITY),
        )
        can_sample = flashbax.make_item_buffer(CAPACITY, LEAST, 1, add_batches=True).can_sample
        players = {
            "cond": guarded(ours(case), lambda state, b=buffer: b.can_sample(state, LEAST), case),
            "peer": guarded(theirs(case), can_sample, case),
        } | ({"mask=": masked(buffer, case)} if case.prioritized else {})
        times = race({form: contender(case, each) for form, each in players.items()}, case.inputs)
        they = times.pop("peer")
        for form, we in times.items():
            yield Result(f"16 buffers, {name}, {form}", "µs", we, "flashbax's cond", they, 1)


def learning_first() -> Iterator[Result]:
    """The new rows do not depend on the batch, which is the worst case."""

    def reordered(case: Case, player: Player) -> Contender:
        def step(carry: Any, x: Any) -> Any:
            state, data = player.rest(carry[0], x[0], x[2])
            return player.add(state, x[1]), data

        return contender(case, player)._replace(step=step)

    for name in ("uniform", "prioritized"):
        case = Case(name, name != "uniform", CAPACITY, 1, steps=100)
        both = {"ours": reordered(case, ours(case)), "peer": reordered(case, theirs(case))}
        we, they = race(both, case.inputs).values()
        yield Result(f"Learning before acting, {name}, 2^16", "µs", we, "flashbax", they, 1)


def results(only: str = "") -> Iterator[Result]:
    for part in (conditions, learning_first):
        yield from part() if only in part.__name__ else ()


if __name__ == "__main__":
    show(results(*sys.argv[1:]))
