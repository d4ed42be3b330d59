"""Keeps a state between compiled calls that donate it, whatever interrupts them.

A signal handler may raise between any two Python bytecodes. If it did so after the old arrays were
donated and before the new ones were kept, the state would be lost. A call that JAX has seen before
runs no Python if it returns only plain containers, so C code can keep its outputs at no cost. For
any other call, the handlers are held back.
"""

import contextlib
import inspect
import itertools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._base.pytrees import PyTree, flatten, is_traced
from jaxreplay._base.signals import signals_held
from jaxreplay._index.table import SlotTable
from jaxreplay._storage.storage import Storage

_KEY = -1


class Call(NamedTuple):
    fn: Callable[..., Any]  # from `calls`
    # Every array that goes into a call or comes out of it costs microseconds.
    writes: Literal["nothing", "table", "state"] = "state"
    random: bool = False
    static: tuple[Any, ...] = ()  # its last arguments


class Owner:
    """A state and a random key, as arrays by their number. One thread may use it at a time."""

    def __init__(self, state: PyTree, key: jax.Array, device: Any = None) -> None:
        leaves, self._structure = flatten(state)
        self._arrays = dict(enumerate(leaves)) | {_KEY: key}
        self._outputs: list[Any] = []  # of the last call
        self._all = tuple(range(len(leaves)))
        self._traceable = not any(isinstance(leaf, Storage) for leaf in leaves)
        nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, SlotTable))
        flags = (isinstance(node, SlotTable) for node in nodes for _ in jax.tree.leaves(node))
        self._table = tuple(itertools.compress(self._all, flags)) if self._traceable else self._all
        self._device = device or next(leaf.device for leaf in leaves if isinstance(leaf, jax.Array))
        self._stay()

    @property
    def state(self) -> PyTree:
        """It lasts until the next call that writes."""
        return self._structure.unflatten(map(self._current().get, self._all))

    @property
    def key(self) -> jax.Array:
        return self._current()[_KEY]

    def successor(self, state: PyTree) -> "Owner":
        """The owner of another state, which stays here unless it is committed to a device."""
        placed = any(isinstance(x, jax.Array) and x.committed for x in jax.tree.leaves(state))
        return Owner(state, jnp.asarray(np.asarray(self.key)), None if placed else self._device)

    def run(self, call: Call, engine: Any, *args: Any, outputs: list[Any] | None = None) -> Any:
        """The call's results. Given `outputs`, `results` can find them even if this raises."""
        arrays, box = self._current(), [] if outputs is None else outputs
        numbers = self._table if call.writes == "table" else self._all
        program = _reading if call.writes == "nothing" else _donating

        def prepare() -> None:
            _refuse_tracers(args)
            if any(map(self._is_away, jax.tree.leaves(args))) or self._would_move():
                raise _MisplacedError
            cleanup.enter_context(signals_held())
            cleanup.callback(self._refuse_traced_outputs)

        key, self._outputs = arrays[_KEY] if call.random else None, box
        given = call, self._structure, numbers, [arrays[i] for i in numbers], key, engine, args
        try:
            with contextlib.ExitStack() as cleanup:
                if not self._traceable:
                    prepare()
                _keep(box, program if self._traceable else _run, (*given, _IfUnseen(prepare)))
        except _MisplacedError:
            self._stay()
            # By way of the host, or they would commit the state, and with it every batch.
            args = jax.tree.map(lambda x: np.asarray(x) if self._is_away(x) else x, args)
            return self.run(call, engine, *args, outputs=box)
        self._outputs = box  # Again, in case a signal handler made a call of its own.
        return _results(box)

    def results(self, outputs: list[Any]) -> Any:
        """Of the call that filled `outputs`, if it has run and no other has since."""
        return _results(outputs) if outputs and outputs is self._outputs else None

    def _current(self) -> dict[int, Any]:
        for arrays, _ in self._outputs:
            self._arrays.update(arrays)
            arrays.clear()
        return self._arrays

    def _refuse_traced_outputs(self) -> None:
        outputs = self._outputs.copy()
        self._outputs.clear()
        self._outputs += _refuse_tracers(outputs)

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
            arrays = {i: x for i, x in self._arrays.items() if isinstance(x, jax.Array)}
            with jax.ensure_compile_time_eval():
                self._arrays.update(jax.device_put(arrays, self._device))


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


def _run(
    call: Call, structure: Any, numbers: Any, arrays: Any, key: Any, engine: Any, args: Any, _: Any
) -> Any:
    """The new arrays by their number, and the leaves of the results under their structure."""
    given = dict(zip(numbers, arrays, strict=True))
    state = structure.unflatten(map(given.get, range(structure.num_leaves)))
    key, now = jax.random.split(key) if call.random else (None, None)
    with jax.named_scope(f"jaxreplay.{call.fn.__name__}"):
        state, *results = call.fn(engine, state, now, *args, *call.static)
    new = dict(zip(numbers, jax.tree.leaves(state), strict=False))
    leaves, shape = flatten(results)
    return new | ({_KEY: key} if call.random else {}), {shape: leaves}


_reading = jax.jit(_run, static_argnums=(0, 1, 2))
_donating = jax.jit(_run, static_argnums=(0, 1, 2), donate_argnums=3)


def _refuse_tracers(values: PyTree) -> PyTree:
    if is_traced(values):
        raise ValueError("Stateful cannot be used in traced code. Use the buffer's pure methods.")
    return values
