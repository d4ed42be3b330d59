"""A `Mixed` for the host loop. `jxr.Stateful` owns the state of every other buffer."""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jaxreplay as jxr


class OwnedMix:
    """Owns a state and a key, behind those of `Stateful`'s methods that training calls."""

    def __init__(self, buffer: jxr.Mixed, state: Any, example: jxr.Step, seed: int) -> None:
        self._buffer, self._example, self._key = buffer, example, jax.random.key(seed)
        self.state = jax.tree.map(jnp.copy, state)

    def add(self, steps: jxr.Step, *, mask: Any) -> None:
        self.state, self._key = _add(self._buffer, self.state, self._key, steps, mask)

    def sample(self, n: int) -> jxr.Batch:
        batch, self._key = _sample(self._buffer, self.state, self._key, n)
        return batch

    def update_priorities(self, ids: jxr.Ids, priorities: Any, *, mask: Any) -> None:
        self.state = _update_priorities(self._buffer, self.state, ids, priorities, mask)

    def save(self, path: Path, *, extras: dict[str, Any]) -> None:
        jxr.save(path, self._buffer, self.state, extras=extras | {"mix": self._key})

    def load(self, path: Path) -> None:
        self.state = jxr.load(path, self._buffer, (self._example,) * len(self.state))
        self._key = jxr.saving.load_extras(path, {"mix": self._key})["mix"]


@functools.partial(jax.jit, donate_argnames="state")
def _add(buffer: jxr.Mixed, state: Any, key: jax.Array, steps: jxr.Step, mask: Any) -> Any:
    key, add_key = jax.random.split(key)
    return buffer.add(state, steps, mask=mask, key=add_key), key


@functools.partial(jax.jit, static_argnames="n")
def _sample(buffer: jxr.Mixed, state: Any, key: jax.Array, n: int) -> Any:
    key, sample_key = jax.random.split(key)
    return buffer.sample(state, sample_key, n), key


@functools.partial(jax.jit, donate_argnames="state")
def _update_priorities(buffer: jxr.Mixed, state: Any, ids: Any, priorities: Any, mask: Any) -> Any:
    return buffer.update_priorities(state, ids, priorities, mask=mask)
