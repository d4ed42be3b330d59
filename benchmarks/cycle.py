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


def vectors(key: jax.Array, *batch_shape: int) -> dict[str, jax.Array]:
    values = jax.random.uniform(key, (*batch_shape, 41))
    fields = {"obs": values[..., :17], "action": values[..., 17:23], "next_obs": values[..., 23:40]}
    return fields | {"reward": values[..., 40], "done": values[..., 0] > 0.99}


def constants(key: jax.Array, *batch_shape: int) -> dict[str, jax.Array]:
    return jax.tree.map(jnp.ones_like, vectors(key, *batch_shape))


def frames(key: jax.Array, *batch_shape: int) -> dict[str, jax.Array]:
    row = jax.random.bits(key, (*batch_shape, 1, 32, 3), jnp.uint8)
    return {"obs": row + jnp.arange(32, dtype=jnp.uint8)[:, None, None]}


def errors(data: dict[str, jax.Array]) -> jax.Array:
    return jnp.abs(data["reward"] + data["next_obs"][:, 0] - data["obs"][:, 0])


class Case(NamedTuple):
    name: str
    prioritized: bool
    capacity: int
    target_speedup: float  # How many times as fast as flashbax it should be.
    items: Callable[..., Any] = vectors
    added: int = 32
    drawn: int = 256
    buffers: tuple[int, ...] = ()  # The axis of a `vmap`, if any.
    steps: int = 500

    def inputs(self, turn: int) -> Any:
        """Returns, for each step, a key, the new items, and the slots that the floor reads."""
        slots_key, steps_key, items_key = jax.random.split(jax.random.key(turn), 3)
        shape = (self.steps, *self.buffers)
        slots = jax.random.randint(slots_key, (*shape, self.drawn), 0, self.capacity)
        items = self.items(items_key, *shape, self.added)
        return jax.random.split(steps_key, shape), items, slots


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
LARGE_PRIORITIZED = CASES[0]
LARGE_UNIFORM = CASES[4]


class Methods(NamedTuple):
    """A buffer behind one interface. `draw` samples, and updates any priorities."""

    init: Callable[[Any], Any]
    add: Callable[[Any, Any], Any]
    draw: Callable[[Any, jax.Array, jax.Array], Any]  # (state, key, slots) -> (state, batch)


def ours(case: Case) -> Methods:
    buffer = (jxr.prioritized if case.prioritized else jxr.uniform)(case.capacity)

    def draw(state: Any, key: jax.Array, _: jax.Array) -> Any:
        batch = buffer.sample(state, key, case.drawn)
        if case.prioritized:
            state = buffer.update_priorities(state, batch.ids, errors(batch.data))
        return state, batch.data

    return Methods(buffer.init, buffer.add, draw)


def theirs(case: Case) -> Methods:
    """Returns the methods of flashbax's item buffer, with the tree that it has for this device."""
    import flashbax

    tree = {"device": jax.default_backend()} if case.prioritized else {}
    make = flashbax.make_prioritised_item_buffer if case.prioritized else flashbax.make_item_buffer
    buffer = make(case.capacity, 1, case.drawn, add_batches=True, **tree)

    def draw(state: Any, key: jax.Array, _: jax.Array) -> Any:
        batch = buffer.sample(state, key)
        if case.prioritized:
            state = buffer.set_priorities(state, batch.indices, errors(batch.experience))
        return state, batch.experience

    return Methods(buffer.init, buffer.add, draw)


def floor(capacity: int) -> Methods:
    """Returns methods that scatter to the next slots and gather given ones, with no metadata."""

    def init(item: Any) -> Any:
        return 0, jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), item)

    def add(state: Any, new: Any) -> Any:
        head, store = state
        n = len(jax.tree.leaves(new)[0])
        at = (head + jnp.arange(n)) % capacity
        store = jax.tree.map(lambda old, rows: old.at[at].set(rows), store, new)
        return (head + n) % capacity, store

    def draw(state: Any, key: jax.Array, slots: jax.Array) -> Any:
        _, store = state
        return state, jax.tree.map(lambda field: field.at[slots].get(mode="clip"), store)

    return Methods(init, add, draw)


def packed(methods: Methods, example: Any) -> Methods:
    """Returns the same methods, on items whose fields lie side by side in one row."""
    row, unravel = ravel_pytree(example)

    def add(state: Any, new: Any) -> Any:
        return methods.add(state, jax.vmap(lambda item: ravel_pytree(item)[0])(new))

    def draw(*args: Any) -> Any:
        state, rows = methods.draw(*args)
        return state, jax.vmap(unravel)(jax.lax.optimization_barrier(rows))

    return Methods(lambda _: methods.init(row), add, draw)


def floors(capacity: int, items: Callable[..., Any]) -> list[Methods]:
    """Returns the floor in both layouts, of which the faster counts."""
    return [floor(capacity), packed(floor(capacity), items(jax.random.key(0)))]


def contender(case: Case, methods: Methods) -> Contender:
    """Returns the cycle on a full buffer. It writes each batch out, as if for a network."""

    def start(key: jax.Array) -> Any:
        state = methods.init(case.items(key))
        part = case.items(key, case.capacity // 16)
        state = jax.tree.map(jnp.asarray, state)
        state = jax.lax.fori_loop(0, 16, lambda _, state: methods.add(state, part), state)
        return state, case.items(key, case.drawn)

    def step(carry: Any, x: Any) -> Any:
        state, _ = carry
        key, new, slots = x
        return methods.draw(methods.add(state, new), key, slots)

    for _ in case.buffers:
        start, step = jax.vmap(start), jax.vmap(step)
    keys = jax.random.split(jax.random.key(0), case.buffers)
    return Contender(step, jax.tree.map(jnp.copy, jax.jit(start)(keys)))


def cycle(case: Case) -> Iterator[Result]:
    apart, together = floors(case.capacity, case.items)
    candidates = {"ours": ours(case), "apart": apart, "together": together}
    if is_installed("flashbax"):
        candidates["flashbax"] = theirs(case)
    times = race({name: contender(case, each) for name, each in candidates.items()}, case.inputs)
    our_cost = times["ours"]
    floor_cost = min(times["apart"], times["together"])
    if "flashbax" in times:
        yield Result(
            case.name,
            "µs",
            our_cost,
            "flashbax",
            times["flashbax"],
            1 / case.target_speedup,
            floor_cost,
        )
    if not case.prioritized:
        yield Result(case.name, "µs", our_cost, "the floor", floor_cost, 1.3)
    elif "flashbax" not in times:
        yield Result(case.name, "µs", our_cost, "the floor", floor_cost, None)


def compile_time(case: Case) -> Result:
    def job(methods: Methods) -> Callable[[Any], Any]:
        step, carry = contender(case, methods)

        def compile_anew(xs: Any) -> None:
            jax.clear_caches()
            compiled_loop(step).lower(carry, xs).compile()

        return compile_anew

    jobs = {"ours": job(ours(case)), "peer": job(theirs(case))}
    times = alternate(jobs, functools.cache(lambda _: case.inputs(0)), rounds=5)
    return Result(
        "Compiling the prioritized cycle", "s", times["ours"], "flashbax", times["peer"], 1 / 1.7
    )


def memory(case: Case) -> Result:
    """Returns the bytes that a slot takes beside its item, with the cycle's temporaries."""
    step, carry = contender(case, ours(case))
    example = case.items(jax.random.key(0))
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
        yield memory(LARGE_PRIORITIZED)
        yield memory(LARGE_UNIFORM)
        yield compile_time(LARGE_PRIORITIZED)


if __name__ == "__main__":
    show(results(*sys.argv[1:]))
