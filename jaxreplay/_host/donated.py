"""The one owner of a state's arrays, which it donates to each compiled call that writes."""

import concurrent.futures
import contextlib
import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._backend.versions import (
    NARROW_DTYPES,
    ONE_THREAD,
    enable_x64,
    is_committed,
    is_x64_enabled,
)
from jaxreplay._base.batch import Batch
from jaxreplay._buffers.engine import Router
from jaxreplay._common.pytrees import PyTree, Structure, flatten
from jaxreplay._host import bundle, context, staging
from jaxreplay._host.calls import Call, Program
from jaxreplay._storage.stand_ins import PlaceholderStorage
from jaxreplay._storage.storage import Storage, is_storage

_NO_CHANGE = contextlib.nullcontext()
_64_BIT_DTYPES = frozenset(map(np.dtype, ["float64", "int64", "uint64", "complex128"]))


class DonatedState:
    """An engine and its state. Use it only under the lock, where no signal handler runs.

    Once a call has donated the arrays, it must not fail, since there is no state to go back to. So
    whatever could fail is tried first: the arguments, the memory, and the files of a disk.

    Attributes:
        host_stores: The storages that are on the host. Compiled code gets a placeholder for each.
        is_on_host: For each source, whether its items are in those.
    """

    def __init__(self, engine: Router, state: PyTree, device: Any = None) -> None:
        context.refuse_tracers(state)
        leaves = jax.tree.leaves(state)
        arrays = [leaf for leaf in leaves if not is_storage(leaf)]
        self.device = device or arrays[0].device
        self._is_committed = self.device != jax.local_devices()[0] or is_committed(arrays[0])
        if self._is_committed:
            arrays = jax.device_put(arrays, self.device)

        # A storage on the host is a leaf of the state.
        self.host_stores: list[Storage] = list(filter(is_storage, leaves))
        self.is_on_host = [not own.store.traceable for _, own in engine.leaf_buffers(state)]
        self._leaf_is_store = list(map(is_storage, leaves))
        _, self._structure = flatten(state)
        _, self._placeholder_structure = flatten(jax.tree.map(_placeholder_for, state))
        self._slots_to_read: dict[int, staging.Slots] = {}  # For the next add to each source.
        self._background_reads: list[concurrent.futures.Future[Batch]] = []

        # A stepwise write would have to take the bundle apart for each of its steps.
        self._bundle_specs = None if self.host_stores else bundle.specs_of(arrays)
        self._arrays = bundle.pack(arrays, self._bundle_specs)

        is_on_cpu = self.device.platform == "cpu"
        self._read_small = _read_small_on_cpu if is_on_cpu else _read
        self._write_small = _write_small_on_cpu if is_on_cpu else _write
        fields = arrays + jax.tree.leaves([store.item_spec for store in self.host_stores])
        self._has_64_bit_fields = any(field.dtype in _64_BIT_DTYPES for field in fields)
        self.set_engine(engine)

    def set_engine(self, engine: Router) -> None:
        # Values on the device are quicker to pass than floats.
        self.engine = jax.tree.map(jnp.asarray, engine)
        self._hyperparameters, engine_structure = flatten(self.engine)
        self._structures = _structures(
            engine_structure, self._placeholder_structure, self._bundle_specs
        )

    @property
    def state(self) -> PyTree:
        """The state, which lasts until the next write."""
        arrays = iter(bundle.unpack(self._arrays, self._bundle_specs))
        stores = iter(self.host_stores)
        leaves = [next(stores if is_store else arrays) for is_store in self._leaf_is_store]
        return self._structure.unflatten(leaves)

    def safe_jax_settings(self) -> contextlib.AbstractContextManager[None]:
        """Returns a block in which the settings of this thread's JAX cannot harm the state."""
        context.check_not_tracing()
        if self._has_64_bit_fields and not is_x64_enabled():
            raise ValueError(
                "This buffer holds 64-bit numbers, which JAX would cut here. Set jax_enable_x64 "
                "for the process, or enter jax.enable_x64(True) in each thread."
            )
        return context.harmless_settings() if context.has_harmful_settings() else _NO_CHANGE

    def can_defer(self, args: PyTree) -> bool:
        """Returns whether these arguments can wait in a block of bytes. It needs no lock."""
        for leaf in jax.tree.leaves(args):
            if isinstance(leaf, jax.Array) and self.device.platform != "cpu":
                return False  # To copy it, the host would have to wait for the accelerator.
            if leaf.dtype in _64_BIT_DTYPES and not self._has_64_bit_fields:
                return False  # The thread that carries it out might not have 64-bit types.
            if leaf.dtype in NARROW_DTYPES:
                return False  # NumPy gives an int4 a whole byte, and JAX half of one.
        return True

    def read(self, call: Call, *args: PyTree, is_small: bool = False) -> Any:
        """Runs a compiled call and returns its result. Nothing is donated, so it may fail."""
        read = self._read_small if is_small else _read
        return read(call, self._structures, self._arrays, self._hyperparameters, args)

    def result_bytes(self, call: Call, *args: PyTree) -> int:
        """Returns the size of what `read` would return, without running anything."""
        result = _read.eval_shape(call, self._structures, self._arrays, self._hyperparameters, args)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(result))

    def write(self, call: Call, *args: PyTree) -> Any:
        """Runs a compiled call in place. It cannot reach the items that are on the host."""
        self._arrays, result = _write(
            call, self._structures, self._arrays, self._hyperparameters, args
        )
        return result

    def write_small(self, call: Call, *args: PyTree) -> Any:
        """Does what `write` does, for a call that touches only a few rows."""
        self._arrays, result = self._write_small(
            call, self._structures, self._arrays, self._hyperparameters, args
        )
        return result

    def write_staged(self, source: int, program: Program, block: np.ndarray, *args: PyTree) -> Any:
        """Does what `write_small` does, for a program with one add to a source on the host."""
        self.check_stores()
        stores = self.engine.sources()[source].core_state(self.state).stores
        slots = self._slots_to_read.pop(source, None)
        if slots is None:
            slots = self.read(staging.SlotsToRead(source))
        slots = staging.of_envs_added_to(slots, program, block, source)
        rows_read = {role: stores[role].read(slots[role]) for role in slots}
        outcome = self.write_small(staging.Staging(program, source), rows_read, block, *args)
        for role, writes in outcome.writes.items():
            for slot, fields in writes:
                stores[role].write_fields(slot, fields)
        self._slots_to_read[source] = outcome.slots_to_read
        return outcome.result

    def write_stepwise(self, call: Call, *args: PyTree) -> Any:
        """Runs any call from Python. Only its work on the index is compiled."""
        self.check_stores()
        self._slots_to_read.clear()
        state, result = call(self.engine, self.state, *args)
        self._arrays = [leaf for leaf in jax.tree.leaves(state) if not is_storage(leaf)]
        return result

    def prepare(self, args: PyTree, *, scans_index: bool = False) -> PyTree:
        """Returns arguments of any size and origin, once it is safe to write with them."""
        args = self.off_other_devices(args)
        if self.device.platform == "cpu":
            # A CPU reports a failure only after the call has started, and then all outputs fail.
            jax.block_until_ready(args)
            needed = 2 * _nbytes(args)  # This is a generous guess at the call's temporary arrays.
            if scans_index:
                indexes = [own.index for _, own in self.engine.leaf_buffers(self.state)]
                needed += 2 * _nbytes(indexes)
            np.empty(needed, np.uint8)  # Raises `MemoryError` if there is none, and touches none.
        return args

    def off_other_devices(self, args: PyTree) -> PyTree:
        """Returns the arguments, with those from other devices on the host.

        Sent straight over, they would commit the state to its device, and with it every batch.
        """

        def bring(leaf: object) -> object:
            if isinstance(leaf, jax.Array) and is_committed(leaf) and leaf.device != self.device:
                return np.asarray(leaf)
            return leaf

        context.refuse_tracers(args)
        return jax.tree.map(bring, args)

    def fetch(self, engine: Router, batch: Batch) -> Batch:
        """Returns a batch from a compiled call with its data, even if those are on the host."""
        return self._fetch(engine, self.state, batch) if self.host_stores else batch

    def fetch_in_background(
        self, thread: concurrent.futures.Executor, engine: Router, batch: Batch
    ) -> "concurrent.futures.Future[Batch]":
        """Starts `fetch` in a thread. Writes to the storages will wait until it has ended."""
        state = self.state
        x64 = is_x64_enabled()  # `enable_x64` is thread-local, so it is passed to the thread.

        def fetch() -> Batch:
            with enable_x64(x64), context.harmless_settings():
                return self._fetch(engine, state, batch)

        future = thread.submit(fetch)
        self._background_reads = [read for read in self._background_reads if not read.done()]
        self._background_reads.append(future)
        return future

    def check_stores(self) -> None:
        """Waits until the storages on the host may be written. Raises if one has lost its rows."""
        if self._background_reads:
            concurrent.futures.wait(self._background_reads)
            self._background_reads.clear()
        for store in self.host_stores:
            store.check()

    def to_device(self, data: PyTree) -> PyTree:
        """Returns data that were read on the host, on the state's device."""
        if self._is_committed:
            return jax.device_put(data, self.device)
        # `device_put` takes long even for an array that is there already.
        return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), data)

    def _fetch(self, engine: Router, state: PyTree, batch: Batch) -> Batch:
        shape = batch.valid.shape
        if len(shape) == 1:
            data = engine.fetch(state, batch).data
        else:
            flat_batch = jax.tree.map(functools.partial(_merge_axes, len(shape)), batch)
            flat_data = engine.fetch(state, flat_batch).data
            data = jax.tree.map(functools.partial(_split_axis, shape), flat_data)
        return dataclasses.replace(batch, data=self.to_device(data))


@dataclass(frozen=True, eq=False)
class _Structures:
    """The static part of a call. Equal ones are one object, which JAX compares far faster."""

    engine: Structure
    state: Structure
    bundle_specs: bundle.Specs | None


_structures = functools.lru_cache(maxsize=1024)(_Structures)


def _run(
    call: Call,
    structures: _Structures,
    arrays: list[Array],
    hyperparameters: list[Array],
    args: tuple[PyTree, ...],
) -> tuple[list[Array], PyTree]:
    """Runs a call on the engine and the state that these leaves make. It returns leaves too."""
    engine = structures.engine.unflatten(hyperparameters)
    state = structures.state.unflatten(bundle.unpack(arrays, structures.bundle_specs))
    with jax.named_scope("jaxreplay.Stateful"):
        state, result = call(engine, state, *args)
    return bundle.pack(jax.tree.leaves(state), structures.bundle_specs), result


def _run_for_result(*args: Any) -> PyTree:
    _, result = _run(*args)
    return result


_jit = functools.partial(jax.jit, static_argnums=(0, 1))
_read = _jit(_run_for_result)
_write = _jit(_run, donate_argnums=2)
_read_small_on_cpu = _jit(_run_for_result, **ONE_THREAD)
_write_small_on_cpu = _jit(_run, donate_argnums=2, **ONE_THREAD)


def _placeholder_for(leaf: object) -> object:
    if isinstance(leaf, Storage):
        return PlaceholderStorage.empty(leaf.item_spec, leaf.capacity)
    return leaf


def _nbytes(tree: PyTree) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def _merge_axes(num_axes: int, field: Array) -> np.ndarray:
    array = np.asarray(field)
    return array.reshape(int(np.prod(array.shape[:num_axes])), *array.shape[num_axes:])


def _split_axis(shape: tuple[int, ...], field: Array) -> Array:
    return field.reshape((*shape, *field.shape[1:]))
