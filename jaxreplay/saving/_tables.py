"""Any buffer's state as named arrays, and back.

A *table* is a `Buffer` or a `TrajectoryBuffer` with a stack of its states. The stack's axes are
those of the user's `vmap`, and then one of buckets or shards, if there are any.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, ShapeDtypeStruct

from jaxreplay._backend.jit import compiled
from jaxreplay._base import checks
from jaxreplay._base.pytrees import PyTree, paths
from jaxreplay._base.stats import Count
from jaxreplay._buffers.changes import engine_of
from jaxreplay._buffers.core import Core
from jaxreplay._buffers.engine import Engine
from jaxreplay._buffers.snapshot import index_of, snapshot_of
from jaxreplay._buffers.state import State
from jaxreplay._storage.device import DeviceStorage
from jaxreplay._wrappers.buckets import BucketedState, Buckets
from jaxreplay._wrappers.mesh import ShardedState, mapped
from jaxreplay._wrappers.shards import Shards
from jaxreplay.saving import _about, _arrays
from jaxreplay.saving._about import About
from jaxreplay.saving._arrays import Untiled
from jaxreplay.saving._redeal import Redeal
from jaxreplay.saving._team import Team

Read = Callable[[str, Any], Any]  # The saved array of a name at an index, for `_arrays.load`.


class Table:
    def __init__(self, buffer: Any) -> None:
        self.engine: Engine = engine_of(buffer)
        if not isinstance(self.engine, Engine):
            raise ValueError(f"buffer must be a buffer such as jxr.fifo(1000), but is {buffer!r}.")
        self.core, self.member_axis = self.engine.core, self.engine.member_axis
        self.settings = self.core.settings() | self.member_axis
        shared = isinstance(self.engine, Shards) and self.engine.mesh.is_multi_process
        self.team = Team.of_all() if shared else Team()

    def pack(self, state: PyTree) -> tuple[About, dict[str, Any]]:
        """What there is to say of a state, and its arrays. The items are not copied."""
        inner, arrays = state, {}
        if isinstance(state, BucketedState):
            inner, arrays = state.buckets, {"strays": state.strays.words()}
        elif isinstance(state, ShardedState):
            inner, arrays = state.shards, {"deal": state.deal}
        lead = inner.index.version.shape if isinstance(inner, State) else ()
        stack = lead[: len(lead) - len(self.member_axis)]
        self.engine.check(state, stack)
        arrays |= _stacked(snapshot_of, lead, _split(inner.index.version), self.core, inner.index)
        about = {"buffer": self.settings, "stack": list(stack)}
        about |= _about.fields(inner) | {"packing": _packing(inner)}
        return about, arrays | _stored(inner)

    def check(self, about: About, example: PyTree, source: Any) -> None:
        saved = about["buffer"]
        if self._is_redealt(about) and not about["stack"]:
            sizes = saved.keys() & self.settings.keys() & {"num_shards", "capacity", "num_envs"}
            saved = saved | {name: self.settings[name] for name in sizes}
        _about.check_settings(saved, self.settings, source)
        _about.check_fields(about, self._blank(example), source)

    def unpack(self, about: About, example: PyTree, read: Read, source: Any) -> PyTree:
        blank, lead = self._blank(example), (*about["stack"], *self.member_axis.values())
        snapshot = jax.eval_shape(snapshot_of, self._any_one, blank.index)
        specs, sharding, parts = snapshot | _stored(blank), None, read
        if isinstance(self.engine, Shards):
            spec = P(*[None] * len(about["stack"]), self.engine.axis)
            sharding = jax.NamedSharding(self.engine.mesh, spec)
            specs["deal"] = ShapeDtypeStruct((), jnp.uint32)
        if self._is_redealt(about):
            redeal = Redeal(
                about["buffer"], self.settings, lambda *at: _arrays.load(read(*at)), source
            )
            parts = _redealt(redeal, specs)

        def place(name: str) -> jax.Array:
            spec = specs[name]
            tiling = spec.tiling if isinstance(spec, Untiled) else None
            shape, held = (*lead, *spec.shape), (*lead, *(spec.array if tiling else spec).shape)

            def load(index: Any) -> np.ndarray:
                at = index[: len(lead)]
                part = parts(name, at)
                expected = np.broadcast_to(0, shape)[at].shape
                if (part.shape, _arrays.dtype_of(part)) != (expected, spec.dtype):
                    raise ValueError(f"In {source}, {name} must be {spec.dtype}{list(shape)}.")
                return _arrays.load(part, tiling)

            if sharding is None:
                return jax.device_put(load(()))
            return jax.make_array_from_callback(held, sharding, load)

        arrays = {name: place(name) for name in specs}
        stored = map(arrays.get, _stored(blank))
        stores = jax.tree.unflatten(jax.tree.structure(blank.stores), stored)
        given = {name: arrays[name] for name in snapshot}, stores
        index = _stacked(index_of, lead, sharding, self.core, *given)
        state = self.core.state_type(index=index, **stores)
        if isinstance(self.engine, Buckets):
            return BucketedState(
                state, Count.of_words(jnp.asarray(_arrays.load(read("strays", ...))))
            )
        return state if sharding is None else ShardedState(state, arrays["deal"])

    def _is_redealt(self, about: About) -> bool:
        return about["buffer"].get("num_shards") != self.member_axis.get("num_shards")

    @property
    def _any_one(self) -> Core:
        """One buffer of a sweep. All have states of the same shapes."""
        return jax.tree.map(lambda value: np.ravel(value)[0], self.core)

    def _blank(self, example: PyTree) -> PyTree:
        return jax.eval_shape(_init, self._any_one, checks.item_spec(example))


@compiled()
def _init(buffer: Core, example: PyTree) -> PyTree:
    return buffer.init(checks.item_spec(example), DeviceStorage)


def _stored(state: PyTree) -> dict[str, Untiled]:
    """The arrays of the stores, in the order of their leaves."""
    return {
        f"{role}_{i}": Untiled(array, store.layout.tilings[i])
        for role, store in sorted(state.stores.items())
        for i, array in enumerate(jax.tree.leaves(store))
    }


def _packing(state: PyTree) -> dict[str, list[str]]:
    """The names of the fields in each of those."""
    return {
        f"{role}_{i}": [paths(store.like)[field] for field in group]
        for role, store in state.stores.items()
        for i, group in enumerate(store.layout.groups if store else ())
    }


def _redealt(redeal: Redeal, specs: dict[str, Any]) -> Read:
    shard = functools.cache(lambda number: redeal.shard(number, specs))
    return lambda name, at: shard(at[0].start or 0)[name][None]


def _split(version: Any) -> Any:
    """How a stack is split over a mesh, if it is."""
    sharding = getattr(version, "sharding", None)
    return sharding if isinstance(sharding, jax.NamedSharding) else None


@compiled("fn", "lead", "sharding")
def _stacked(
    fn: Callable[..., Any], lead: tuple[int, ...], sharding: Any, buffer: Core, *args: PyTree
) -> PyTree:
    """`fn(buffer, *args)`, mapped over leading axes. A hyperparameter may have the first."""

    def spread(value: jax.Array) -> jax.Array:
        if value.shape != lead[: value.ndim]:
            raise ValueError(
                f"buffer is a sweep of shape {value.shape}, but state is a stack of {lead} states."
            )
        return jax.lax.broadcast_in_dim(value, lead, range(value.ndim))

    for _ in lead:
        fn = jax.vmap(fn)
    if sharding is not None:
        fn = mapped(fn, sharding.mesh, (sharding.spec,) * (1 + len(args)), sharding.spec)
    return fn(jax.tree.map(spread, buffer), *args)
