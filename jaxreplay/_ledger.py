"""What a state means, beside its items: plain arrays, with no tree, hash table or packing.

Checkpoints, journals and `resize` all make their states from a ledger, so the indexes can be
redesigned without touching any of them. docs/formats.md describes each array.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxreplay._backend.indexing import iota
from jaxreplay._buffer import Buffer
from jaxreplay._jax import PyTree, compiled, count
from jaxreplay._lanes import Lanes, Marks
from jaxreplay._ring import Ring
from jaxreplay._samplers import Prioritized
from jaxreplay._slots import Entries
from jaxreplay._state import BufferState, TrajectoryState
from jaxreplay._stats import Count
from jaxreplay._store import Store
from jaxreplay._trajectory import TrajectoryBuffer
from jaxreplay._unique import Chains

Ledger = dict[str, Array]
Stores = dict[str, Store | None]
Plain = Buffer | TrajectoryBuffer

_MARKS = ("obs_row", "clock", "first", "terminated", "truncated")


@compiled()
def ledger_of(buffer: Plain, state: BufferState | TrajectoryState) -> Ledger:
    books, entries = state.books, state.books.read()
    ledger = {
        "serial": entries.serial.words(),
        "priority": entries.priority,
        "version": entries.version,
        "default_priority": books.largest,
        "current_version": state.version,
        "counts": books.counts[:-1].words(),
    }
    # Not derived: a weight has the rates of the call that set it, and their rounding.
    if isinstance(buffer.sampler, Prioritized) and (nodes := books.tree(buffer.sampler)):
        ledger["weight"] = buffer.sampler._tree(buffer.capacity).leaves(nodes)
    if isinstance(state, BufferState):
        return ledger | {"order": state.ring.at(iota(buffer.capacity))}
    lanes = state.lanes
    marks = dict(zip(_MARKS, lanes.read(), strict=True))
    return (
        ledger | marks | {"head": lanes.head, "size": lanes.size, "cuts": books.counts[-1].words()}
    )


@compiled()
def indexes_of(buffer: Plain, ledger: Ledger, stores: Stores) -> dict[str, PyTree]:
    """The fields of a state, less its stores."""
    free = jnp.zeros(buffer.capacity, bool)
    entries = Entries(Count.of_words(ledger["serial"]), ledger["priority"], ledger["version"], free)
    if isinstance(buffer, Buffer):
        keys: Any = stores["keys"] or stores["store"]
        fields: dict[str, PyTree] = {
            "ring": Ring.of(ledger["order"], count(entries.stored), by_age=buffer._by_age),
            "chains": Chains.of(keys, entries.stored) if buffer.unique else None,
        }
    else:
        marks = Marks(*(ledger[name] for name in _MARKS))
        lanes = Lanes.of(marks, ledger["head"], ledger["size"], buffer.view._reach)
        drawable = lanes.drawable(iota(buffer.capacity).reshape(buffer.num_envs, -1).T).T.ravel()
        entries = entries._replace(hidden=entries.stored & ~drawable)
        fields = {"lanes": lanes}

    cuts = ledger.get("cuts", jnp.zeros(2, jnp.uint32))
    largest, counts = (
        ledger["default_priority"],
        Count.of_words(jnp.vstack([ledger["counts"], cuts])),
    )
    books = dataclasses.replace(buffer._table.init(), largest=largest, counts=counts)
    books = buffer._table.rebuild(books, entries.pack())
    if isinstance(buffer.sampler, Prioritized) and "weight" in ledger:
        tree = buffer.sampler._tree(buffer.capacity)
        books = books.with_tree(buffer.sampler, tree.build(ledger["weight"]))
    return fields | {"books": books, "version": ledger["current_version"]}


def assemble(indexes: dict[str, PyTree], stores: Stores) -> Any:
    """Joins the stores to their indexes. Outside `jit`, this copies nothing."""
    kind: Any = TrajectoryState if "lanes" in indexes else BufferState
    return kind(**indexes | stores)


def state_of(buffer: Plain, ledger: Ledger, stores: Stores) -> Any:
    return assemble(indexes_of(buffer, ledger, stores), stores)
