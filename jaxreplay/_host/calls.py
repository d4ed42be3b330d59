"""What `Stateful` runs: `(engine, state, key, *args) -> (new state or None, *results)`."""

from typing import Any

from jaxreplay._base.pytrees import PyTree
from jaxreplay._buffers.buffer_core import BufferCore
from jaxreplay._buffers.engine import Engine
from jaxreplay._wrappers.buckets import Buckets


def add(engine: Engine, state: PyTree, key: Any, rows: Any) -> Any:
    return engine.offer(state, rows, key)[:1]


def offer(engine: Engine, state: PyTree, key: Any, rows: Any) -> Any:
    return engine.offer(state, rows, key)


def sample(engine: Engine, state: PyTree, key: Any, by: Any, n: int, replace: bool) -> Any:
    return None, engine.sample(state, key, by, n=n, replace=replace)


def pop(
    engine: BufferCore | Buckets, state: PyTree, key: Any, by: Any, n: int, partial: bool
) -> Any:
    return engine.pop(state, key, by, 0 if partial else n, n=n)


def pop_ready(engine: Buckets, state: PyTree, key: Any, n: int) -> Any:
    return engine.pop_ready(state, key, n=n)


def change(engine: Engine, state: PyTree, key: Any, change: Any) -> Any:
    return (engine.change(state, change),)


def get(engine: Engine, state: PyTree, key: Any, ids: Any) -> Any:
    return None, engine.get(state, ids)


def find(engine: BufferCore | Buckets, state: PyTree, key: Any, items: Any, keys: Any) -> Any:
    return None, engine.find(state, items, keys)
