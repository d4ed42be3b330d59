"""What `Stateful` runs: `(engine, state, key, *args) -> (new state or None, *results)`."""

from typing import Any

from jaxreplay._base.pytrees import PyTree
from jaxreplay._buffers.engine import Engine
from jaxreplay._wrappers.buckets import Buckets


def add(engine: Engine, state: PyTree, key: Any, rows: Any) -> Any:
    return engine.offer(state, rows, key)[:1]


def offer(engine: Engine, state: PyTree, key: Any, rows: Any) -> Any:
    return engine.offer(state, rows, key)


def sample(engine: Engine, state: PyTree, key: Any, by: Any, n: int, replace: bool) -> Any:
    return None, engine.sample(state, key, by, n=n, replace=replace)


def take(engine: Engine, state: PyTree, key: Any, by: Any, n: int, least: int) -> Any:
    return engine.take(state, key, by, least, n=n)


def pop(engine: Engine, state: PyTree, key: Any, by: Any, n: int, least: int) -> Any:
    return engine.pop(state, key, by, least, n=n)


def pop_ready(engine: Buckets, state: PyTree, key: Any, by: None, n: int, least: int) -> Any:
    if least > n:
        state, batch = engine.at(bucket=0).pop(state, key, by, least, n=n)
        return state, -1, batch
    return engine.pop_ready(state, key, n=n)


def change(engine: Engine, state: PyTree, key: Any, change: Any) -> Any:
    return (engine.change(state, change),)


def get(engine: Engine, state: PyTree, key: Any, ids: Any) -> Any:
    return None, engine.get(state, ids)


def contents(engine: Engine, state: PyTree, key: Any) -> Any:
    return None, engine.contents(state)


def window_ids(engine: Engine, state: PyTree, key: Any, ids: Any) -> Any:
    return None, engine.window_ids(state, ids)


def find(engine: Engine, state: PyTree, key: Any, items: Any, keys: Any) -> Any:
    return None, engine.find(state, items, keys)


def level(engine: Engine, state: PyTree, key: Any) -> Any:
    """How many items were ever added, and how many each member holds."""
    return None, engine.stats(state).added.words(), engine.members(state).index.ring.size
