"""Races flashbax and the floor over an agent's cycle: add, sample, and update the priorities."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from race import Contender, Result, alternate, compiled_loop, is_installed, race, show

import jaxreplay as jxr


def vectors(key: jax.Array, *lead: int) -> dict[str, jax.Array]:
    values = jax.random.uniform(key, (*lead, 41))
    fields = {"obs": values[..., :17], "action": values[..., 17:23], "next_obs": values[..., 23:40]}
    return fields | {"reward": values[..., 40], "done": values[..., 0] > 0.99}


def constants(key: jax.Array, *lead: int) -> dict[str, jax.Array]:
    return jax.tree.map(jnp.ones_like, vectors(key, *lead))


def frames(key: jax.Array, *lead: int) -> dict[str, jax.Array]:
    row = jax.random.bits(key, (*lead, 1, 32, 3), jnp.uint8)
    return {"obs": row + jnp.arange(32, dtype=jnp.uint8)[:, None, None]}


def errors(data: dict[str, jax.Array]) -> jax.Array:
    return jnp.abs(data["reward"] + data["next_obs"][:, 0] - data["obs"][:, 0])


class Case(NamedTuple):
    name: str
    prioritized: bool
    capacity: int
    lead: float  # How many times as fast as flashbax it should be.
    items: Callable[..., Any] = vectors
    added: int = 32
    drawn: int = 256
    buffers: tuple[int, ...] = ()  # The axis of a `vmap`, if any.
    steps: int = 500

    def inputs(self, turn: int) -> Any:
        """For each step: a key, new items, and for the floor, which slots to read."""
        keys, lead = jax.random.split(jax.random.key(turn), 3), (self.steps, *self.buffers)
        slots = jax.random.randint(keys[0], (*lead, self.drawn), 0, self.capacity)
        return jax.random.split(keys[1], lead), self.items(keys[2], *lead, self.added), slots


CASES = [
    Case("Prioritized, 2^20", True, 2**20, 3),
    Case("Prioritized, 2^20, constant rows", True, 2**20, 3, constants),
    Case("Prioritized, 10,000, add 8, sample 64", True, 10_000, 2, added=8, drawn=64),
    Case("Prioritized, 16 buffers of 2^16", True, 2**16, 2.5, buffers=(16,), steps=50),
    Case("Uniform, 2^20", False, 2**20, 1),
    Case("Uniform, frames, 2^16", False, 2**16, 1, frames, steps=200),
    Case("Prioritized, 2^20, sample 32,768", True, 2**20, 1, drawn=2**15, steps=10),
    Case("Uniform, 2^20, sample 32,768", False, 2**20, 1, drawn=2**15, steps=10),
]


class Player(NamedTuple):
    init: Callable[[Any], Any]
    add: Callable[[Any, Any], Any]
    rest: Callable[[Any, jax.Array, jax.Array], Any]  # (state, key, slots) -> (state, batch)


def ours(case: Case) -> Player:
    buffer = (jxr.prioritized if case.prioritized else jxr.uniform)(case.capacity)

    def rest(state: Any, key: jax.Array, _: jax.Array) -> Any:
        batch = buffer.sample(state, key, case.drawn)
        if case.prioritized:
            state = buffer.update_priorities(state, batch.ids, errors(batch.data))
        return state, batch.data

    return Player(buffer.init, buffer.add, rest)


def theirs(case: Case) -> Player:
    """flashbax has a tree for CPUs, and another for accelerators."""
    import flashbax

    tree = {"device": jax.default_backend()} if case.prioritized else {}
    make = flashbax.make_prioritised_item_buffer if case.prioritized else flashbax.make_item_buffer
    buffer = make(case.capacity, 1, case.drawn, add_batches=True, **tree)

    def rest(state: Any, key: jax.Array, _: jax.Array) -> Any:
        batch = buffer.sample(state, key)
        if case.prioritized:
            state = buffer.set_priorities(state, batch.indices, errors(batch.experience))
        return state, batch.experience

    return Player(buffer.init, buffer.add, rest)


def floor(capacity: int) -> Player:
    """Scatters to the next slots, and gathers from given ones. It keeps no metadata."""

    def init(item: Any) -> Any:
        return 0, jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), item)

    def add(state: Any, new: Any) -> Any:
        (head, store), n = state, len(jax.tree.leaves(new)[0])
        at = (head + jnp.arange(n)) % capacity
        store = jax.tree.map(lambda old, rows: old.at[at].set(rows), store, new)
        return (head + n) % capacity, store

    def rest(state: Any, _: jax.Array, slots: jax.Array) -> Any:
        return state, jax.tree.map(lambda field: field.at[slots].get(mode="clip"), state[1])

    return Player(init, add, rest)


def packed(player: Player, example: Any) -> Player:
    """The same player, with each item's fields side by side in one row."""
    row, unravel = ravel_pytree(example)

    def add(state: Any, new: Any) -> Any:
        return player.add(state, jax.vmap(lambda item: ravel_pytree(item)[0])(new))

    def rest(*args: Any) -> Any:
        state, rows = player.rest(*args)
        return state, jax.vmap(unravel)(jax.lax.optimization_barrier(rows))

    return Player(lambda _: player.init(row), add, rest)


def floors(capacity: int, items: Callable[..., Any]) -> list[Player]:
    """Both layouts, of which the faster counts."""
    return [floor(capacity), packed(floor(capacity), items(jax.random.key(0)))]


def contender(case: Case, player: Player) -> Contender:
    """A full buffer. Each batch is written out whole, as it would be for a network to read."""

    def start(key: jax.Array) -> Any:
        state, part = player.init(case.items(key)), case.items(key, case.capacity // 16)
        state = jax.tree.map(jnp.asarray, state)
        state = jax.lax.fori_loop(0, 16, lambda _, state: player.add(state, part), state)
        return state, case.items(key, case.drawn)

    def step(carry: Any, x: Any) -> Any:
        key, new, slots = x
        return player.rest(player.add(carry[0], new), key, slots)

    for _ in case.buffers:
        start, step = jax.vmap(start), jax.vmap(step)
    keys = jax.random.split(jax.random.key(0), case.buffers)
    return Contender(step, jax.tree.map(jnp.copy, jax.jit(start)(keys)))


def cycle(case: Case) -> Iterator[Result]:
    apart, together = floors(case.capacity, case.items)
    players = {"ours": ours(case), "apart": apart, "together": together}
    if is_installed("flashbax"):
        players["flashbax"] = theirs(case)
    times = race({name: contender(case, each) for name, each in players.items()}, case.inputs)
    we, least = times["ours"], min(times["apart"], times["together"])
    if "flashbax" in times:
        yield Result(case.name, "µs", we, "flashbax", times["flashbax"], 1 / case.lead, least)
    if not case.prioritized:
        yield Result(case.name, "µs", we, "the floor", least, 1.3)
    elif "flashbax" not in times:
        yield Result(case.name, "µs", we, "the floor", least, None)


def compile_time(case: Case) -> Result:
    def job(player: Player) -> Callable[[Any], Any]:
        step, carry = contender(case, player)
        return lambda xs: (jax.clear_caches(), compiled_loop(step).lower(carry, xs).compile())[0]

    jobs = {"ours": job(ours(case)), "peer": job(theirs(case))}
    times = alternate(jobs, functools.cache(lambda _: case.inputs(0)), rounds=5)
    return Result(
        "Compiling the prioritized cycle", "s", times["ours"], "flashbax", times["peer"], 1 / 1.7
    )


def memory(case: Case) -> Result:
    """All that a slot takes beside its item: in the state, and as temporaries of the cycle."""
    (step, carry), example = contender(case, ours(case)), case.items(jax.random.key(0))
    program = compiled_loop(step).lower(carry, case.inputs(0)).compile()
    held = sum(leaf.nbytes for leaf in jax.tree.leaves(carry[0]))
    used = (held + program.memory_analysis().temp_size_in_bytes) / case.capacity
    used -= sum(field.nbytes for field in example.values())
    return Result(f"Memory a slot: {case.name.lower()}", "bytes", used, "the limit", 48, 1)


def results(only: str = "") -> Iterator[Result]:
    for case in CASES:
        if only in case.name:
            yield from cycle(case)
    if not only:
        yield from (memory(CASES[0]), memory(CASES[4]), compile_time(CASES[0]))


if __name__ == "__main__":
    show(results(*sys.argv[1:]))
