"""Keeps a state between compiled calls that donate it, whatever interrupts them.

A signal handler may raise between any two Python bytecodes. If it did so after the old arrays were
donated and before the new ones were kept, the state would be lost. A call that JAX has seen before
runs no Python if it returns only plain containers, so C code can keep its outputs at no cost. For
any other call, the handlers are held back.
"""

import contextlib
import dataclasses
import inspect
import itertools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._base.batch import Batch
from jaxreplay._base.pytrees import PyTree, flatten, is_traced
from jaxreplay._base.signals import signals_held
from jaxreplay._index.table import SlotTable
from jaxreplay._storage.stand_ins import Elsewhere
from jaxreplay._storage.storage import is_storage

_KEY = -1
_WIDE = "float64", "int64", "uint64", "complex128"


class Call(NamedTuple):
    fn: Callable[..., Any]  # from `calls`
    # Every array that goes into a call or comes out of it costs microseconds.
    writes: Literal["nothing", "table", "state"] = "state"
    random: bool = False
    static: tuple[Any, ...] = ()  # its last arguments
    moves_items: bool = False  # Whether it writes items, or reads others than those it returns.


class Owner:
    """A state and a random key, as arrays by their number. One thread may use it at a time."""

    def __init__(self, state: PyTree, key: jax.Array, device: Any = None) -> None:
        leaves, self._structure = flatten(refuse_tracers(state))
        # Storages on the host are leaves. Compiled code gets a stand-in for each.
        self._stores = tuple((i, leaf) for i, leaf in enumerate(leaves) if is_storage(leaf))
        self._holes = tuple((i, Elsewhere.empty(x.like, x.capacity)) for i, x in self._stores)
        self._all = tuple(i for i, leaf in enumerate(leaves) if not is_storage(leaf))
        self._arrays = {i: leaves[i] for i in self._all} | {_KEY: key}
        self._outputs: list[Any] = []  # of the last call
        nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, SlotTable))
        flags = (isinstance(node, SlotTable) for node in nodes for _ in jax.tree.leaves(node))
        self._table = tuple(itertools.compress(itertools.count(), flags))
        self._device = device or leaves[self._all[0]].device
        fields = leaves + [field for _, hole in self._holes for field in hole.fields]
        self._is_wide = any(x.dtype.name in _WIDE for x in fields if not is_storage(x))
        self._stay()

    @property
    def state(self) -> PyTree:
        """It lasts until the next call that writes."""
        return _unflatten(self._structure, self._current() | dict(self._stores))

    @property
    def bare(self) -> PyTree:
        """The state as compiled code sees it."""
        return _unflatten(self._structure, self._current() | dict(self._holes))

    @property
    def key(self) -> jax.Array:
        return self._current()[_KEY]

    @key.setter
    def key(self, key: jax.Array) -> None:
        self._current()[_KEY] = key

    def successor(self, state: PyTree, key: Any) -> "Owner":
        """The owner of another state, which stays here unless it is committed to a device."""
        placed = any(isinstance(x, jax.Array) and x.committed for x in jax.tree.leaves(state))
        return Owner(state, jnp.asarray(np.asarray(key)), None if placed else self._device)

    def complete(self, engine: Any, batch: Batch) -> Batch:
        """A batch that a compiled call gave, with its data even if those are on the host."""
        return self.placed(engine.fetch(self.state, batch)) if self._stores else batch

    def placed(self, batch: Batch) -> Batch:
        home = self._device if batch.valid.committed else None
        return dataclasses.replace(batch, data=jax.device_put(batch.data, home))

    def run(self, call: Call, engine: Any, *args: Any, outputs: list[Any] | None = None) -> Any:
        """The call's results. Given `outputs`, `results` can find them even if this raises."""
        arrays, box = self._current(), [] if outputs is None else outputs
        numbers = self._table if call.writes == "table" else self._all
        program: Any = _reading if call.writes == "nothing" else _donating
        layout: Any = self._structure, numbers, self._holes

        def prepare() -> None:
            refuse_tracers(args)
            self._check_width()
            if any(map(self._is_away, jax.tree.leaves(args))) or self._would_move():
                raise _MisplacedError
            cleanup.enter_context(signals_held())
            cleanup.callback(self._refuse_traced_outputs)

        key, self._outputs = arrays[_KEY] if call.random else None, box
        inputs = [arrays[i] for i in numbers], key, engine, args, _IfUnseen(prepare)
        try:
            with contextlib.ExitStack() as cleanup:
                if self._stores and call.moves_items:
                    # Step by step. Once one has donated the index, none may fail.
                    program, layout = _run, (self._structure, numbers, self._stores)
                    self.check_context()
                    prepare()
                    for _, store in self._stores if call.writes != "nothing" else ():
                        store.flush()
                _keep(box, program, (call, layout, *inputs))
        except _MisplacedError:
            self._stay()
            # By way of the host, or they would commit the state, and with it every batch.
            args = jax.tree.map(lambda x: np.asarray(x) if self._is_away(x) else x, args)
            return self.run(call, engine, *args, outputs=box)
        self._outputs = box  # Again, in case a signal handler made a call of its own.
        return _results(box)

    def check_context(self) -> None:
        """Raises if JAX, as this thread has it now, would trace or narrow what it is given."""
        refuse_tracers(_probe())
        self._check_width()

    def results(self, outputs: list[Any]) -> Any:
        """Of the call that filled `outputs`, if it has run and no other has since."""
        return _results(outputs) if outputs and outputs is self._outputs else None

    def _check_width(self) -> None:
        if self._is_wide and not jax.enable_x64.value:
            raise ValueError(
                "This buffer holds 64-bit numbers, which JAX would cut here. Set jax_enable_x64 "
                "for the process, or enter jax.enable_x64(True) in each thread."
            )

    def _current(self) -> dict[int, Any]:
        for arrays, _ in self._outputs:
            self._arrays.update(arrays)
            arrays.clear()
        return self._arrays

    def _refuse_traced_outputs(self) -> None:
        outputs = self._outputs.copy()
        self._outputs.clear()
        self._outputs += refuse_tracers(outputs)

    def _is_away(self, leaf: Any) -> bool:
        return isinstance(leaf, jax.Array) and leaf.committed and leaf.device != self._device

    def _would_move(self) -> bool:
        """Whether JAX would take the arrays to a default device, for not being committed."""
        first = jax.local_devices()[0]
        return {first, jax.default_device.value or first} != {self._device} and not self._arrays[
            _KEY
        ].committed

    def _stay(self) -> None:
        if self._would_move():
            with jax.ensure_compile_time_eval():
                self._arrays.update(jax.device_put(self._arrays, self._device))


class _MisplacedError(Exception):
    pass


def _results(outputs: list[Any]) -> Any:
    ((structure, leaves),) = outputs[0][1].items()
    return structure.unflatten(leaves)


def _keep(outputs: list[Any], program: Callable[..., Any], arguments: Any) -> None:
    outputs.extend(itertools.starmap(program, [arguments]))


@jax.tree_util.register_pytree_node_class
class _IfUnseen:
    """An empty argument that calls back when Python code flattens it, as JAX's slow path does."""

    def __init__(self, callback: Callable[[], None] | None) -> None:
        self._callback = callback

    def tree_flatten(self) -> tuple[tuple[()], None]:
        caller = cast(Any, inspect.currentframe()).f_back.f_code
        if self._callback and caller is not _keep.__code__:
            callback, self._callback = self._callback, None
            callback()
        return (), None

    @classmethod
    def tree_unflatten(cls, *_: Any) -> "_IfUnseen":
        return cls(None)


def _unflatten(structure: Any, leaves: dict[int, Any]) -> PyTree:
    return structure.unflatten(map(leaves.get, range(structure.num_leaves)))


def _run(call: Call, layout: Any, arrays: Any, key: Any, engine: Any, args: Any, _: Any) -> Any:
    """The new arrays by their number, and the leaves of the results under their structure."""
    structure, numbers, stores = layout
    state = _unflatten(structure, dict(zip(numbers, arrays, strict=True)) | dict(stores))
    key, now = jax.random.split(key) if call.random else (None, None)
    with jax.named_scope(f"jaxreplay.{call.fn.__name__}"):
        state, *results = call.fn(engine, state, now, *args, *call.static)
    new = zip(numbers, itertools.filterfalse(is_storage, jax.tree.leaves(state)), strict=False)
    leaves, shape = flatten(results)
    return dict(new) | ({_KEY: key} if call.random else {}), {shape: leaves}


_reading = jax.jit(_run, static_argnums=(0, 1))
_donating = jax.jit(_run, static_argnums=(0, 1), donate_argnums=2)
_probe = jax.jit(lambda: 0)  # In traced code, this gives a tracer.


def refuse_tracers(values: PyTree) -> PyTree:
    if is_traced(values):
        raise ValueError("Stateful cannot be used in traced code. Use the buffer's pure methods.")
    return values
