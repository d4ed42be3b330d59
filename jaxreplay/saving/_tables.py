"""Any buffer's state as named arrays, and back.

A *table* is a `Buffer` or a `TrajectoryBuffer` with a stack of its states. The stack's axes are
those of the user's `vmap`, and then one of buckets or shards, if there are any.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, ShapeDtypeStruct

from jaxreplay import _checks, _ledger, _mesh
from jaxreplay._bucketed import Bucketed, BucketedState
from jaxreplay._jax import PyTree, compiled, paths
from jaxreplay._ledger import Plain
from jaxreplay._sharded import Sharded
from jaxreplay._state import ShardedState
from jaxreplay._stats import Count
from jaxreplay.saving import _about, _arrays
from jaxreplay.saving._about import About
from jaxreplay.saving._arrays import Untiled
from jaxreplay.saving._redeal import Redeal
from jaxreplay.saving._team import Team

Read = Callable[[str, Any], Any]  # The saved array of a name at an index, for `_arrays.load`.


@dataclass(frozen=True)
class Table:
    whole: Plain | Bucketed | Sharded

    def __post_init__(self) -> None:
        if not isinstance(self.whole, Plain | Bucketed | Sharded):
            raise ValueError(
                f"buffer must be a buffer such as jxr.fifo(1000), but is {self.whole!r}."
            )

    @property
    def buffer(self) -> Plain:
        return self.whole if isinstance(self.whole, Plain) else self.whole.buffer

    @property
    def copies(self) -> dict[str, int]:
        names = [name for name in ("num_buckets", "num_shards") if hasattr(self.whole, name)]
        return {name: getattr(self.whole, name) for name in names}

    @property
    def settings(self) -> About:
        return _about.settings(self.buffer) | self.copies

    @property
    def team(self) -> Team:
        shared = isinstance(self.whole, Sharded) and self.whole.mesh.is_multi_process
        return Team.of_all() if shared else Team()

    def pack(self, state: PyTree) -> tuple[About, dict[str, Any]]:
        """What there is to say of a state, and its arrays. The items are not copied."""
        inner, arrays = state, {}
        if isinstance(state, BucketedState):
            inner, arrays = state.buckets, {"strays": state.strays.words()}
        elif isinstance(state, ShardedState):
            inner, arrays = state.shards, {"deal": state.deal}
        lead = np.shape(getattr(inner, "version", 0))
        stack = lead[: len(lead) - len(self.copies)]
        self.whole._check(state, stack)
        arrays |= _stacked(_ledger.ledger_of, lead, _split(inner.version), self.buffer, inner)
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
        blank, lead = self._blank(example), (*about["stack"], *self.copies.values())
        ledger = jax.eval_shape(_ledger.ledger_of, self._any_one, blank)
        specs, sharding, parts = ledger | _stored(blank), None, read
        if isinstance(self.whole, Sharded):
            spec = P(*[None] * len(about["stack"]), self.whole.axis)
            sharding = jax.NamedSharding(self.whole.mesh, spec)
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
        given = {name: arrays[name] for name in ledger}, stores
        indexes = _stacked(_ledger.indexes_of, lead, sharding, self.buffer, *given)
        state = _ledger.assemble(indexes, stores)
        if isinstance(self.whole, Bucketed):
            return BucketedState(
                state, Count.of_words(jnp.asarray(_arrays.load(read("strays", ...))))
            )
        return state if sharding is None else ShardedState(state, arrays["deal"])

    def _is_redealt(self, about: About) -> bool:
        return about["buffer"].get("num_shards") != self.copies.get("num_shards")

    @property
    def _any_one(self) -> Plain:
        """One buffer of a sweep over rates. All have states of the same shapes."""
        return jax.tree.map(lambda rate: np.ravel(rate)[0], self.buffer)

    def _blank(self, example: PyTree) -> PyTree:
        return jax.eval_shape(_init, self._any_one, _checks.item_spec(example))


@compiled()
def _init(buffer: Plain, example: PyTree) -> PyTree:
    return buffer.init(example)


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
    fn: Callable[..., Any], lead: tuple[int, ...], sharding: Any, buffer: Plain, *args: PyTree
) -> PyTree:
    """`fn(buffer, *args)`, mapped over leading axes. A rate has the first of those, or none."""

    def spread(rate: jax.Array) -> jax.Array:
        if rate.shape != lead[: rate.ndim]:
            raise ValueError(
                f"buffer has rates of shape {rate.shape}, but state is a stack of {lead} states."
            )
        return jax.lax.broadcast_in_dim(rate, lead, range(rate.ndim))

    for _ in lead:
        fn = jax.vmap(fn)
    if sharding is not None:
        fn = _mesh.mapped(fn, sharding.mesh, (sharding.spec,) * (1 + len(args)), sharding.spec)
    return fn(jax.tree.map(spread, buffer), *args)
