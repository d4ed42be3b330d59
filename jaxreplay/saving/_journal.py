"""`Journal`: a buffer's items, written once each as they come, and what becomes of them."""

import threading
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from typing_extensions import Self

from jaxreplay._backend.jit import compiled
from jaxreplay._base.count import Count, int64_to_words
from jaxreplay._base.stats import STAT_NAMES, counter_index
from jaxreplay._buffers.buffer import Buffer
from jaxreplay._buffers.snapshot import state_of
from jaxreplay._buffers.state import BufferState, Index, Snapshot, Stores
from jaxreplay._common import disk
from jaxreplay._common.integers import ceil_div
from jaxreplay._common.pytrees import PyTree, leaf_names
from jaxreplay._index.entries import Entries
from jaxreplay._storage.storage import Storage
from jaxreplay.saving import _metadata, _older_journals
from jaxreplay.saving._history import CHANGE, TALLY, History
from jaxreplay.saving._journal_file import JournalFile
from jaxreplay.saving._metadata import Metadata

_SPOT_CHECKS = 16
_FEW_ITEMS = 8  # An ordinary write-back may well change all of so few, so that proves nothing.
_COUNTERS = ["counts", "current_version", "default_priority", "rewrites"]  # Of a tally.


class Appended(NamedTuple):
    written: int  # The new items.
    missed: int  # The items that came and left between two appends.


class Journal:
    """An append-only file of a `Buffer`'s items, their updates and their removals.

    Only one `Journal` at a time can have a file open. Where locks do not work, two can, and the
    second to append raises `BlockingIOError`.
    """

    def __init__(self, path: disk.PathLike) -> None:
        self._lock = threading.Lock()
        self._file = JournalFile(disk.local_path(path))
        self._has_been_used = False  # Whether this object has restored or appended a state.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Releases the file to other writers. Everything appended is already on disk."""
        with self._lock:
            self._file.close()

    def append(self, buffer: Buffer, state: BufferState) -> Appended:
        """Writes what has changed since the last append: new items, updates, uses and removals.

        Returns `(written, missed)` once that is on the disk. `written` counts the new items, and
        `missed` those that left before they could be written. `state` must descend from the last
        one appended or restored.
        """
        with self._lock:
            self._check_buffer(buffer)
            buffer._core.check_state(state)
            metadata = self._describe(buffer, state)
            if self._history.metadata is None:
                self._file.append(lambda: [_metadata.encode(metadata)])
            slots = _slots_of(state.index)
            history = self._history
            old = np.flatnonzero((slots["serial"] > 0) & (slots["serial"] <= history.added))
            self._check_lineage(state, slots, old)
            rewritten = self._rewritten(state, old)
            self._check_shares_an_item(old, rewritten)

            new = np.flatnonzero(slots["serial"] > history.added)
            new = new[np.argsort(slots["serial"][new])]
            missed = int(state.index.table.counter("added")) - history.added - len(new)
            recorded = np.concatenate([rewritten, new])
            changes = _changes(history.slots, slots, recorded)
            tally = _tally(state.index, len(changes))

            def payload() -> Iterator[disk.Bytes]:
                yield tally.tobytes()
                for block in _in_blocks(recorded, history.block_size):
                    yield self._records(state, block).view(np.uint8)
                yield changes.tobytes()

            if len(changes) or tally[_COUNTERS] != history.tally[_COUNTERS]:
                self._file.append(payload)
            self._has_been_used = True
            return Appended(len(new), missed)

    def restore(self, buffer: Buffer, example: PyTree) -> BufferState:
        """Returns the state at the last append, or an empty state if there was none."""
        with self._lock:
            self._check_buffer(buffer)
            self._describe(buffer, jax.eval_shape(lambda: buffer.init(example)))
            self._has_been_used = True
            state = buffer.init(example)
            history = self._history
            if not history.appends:
                return state
            slots = history.slots.copy()
            tally = history.tally
            stores, version = self._read_items(state)

        core = buffer._core
        num_items = int(np.count_nonzero(slots["serial"]))
        unnamed = _older_journals.unnamed_removals(tally["counts"], num_items)
        counts = _older_journals.without_removals(tally["counts"], unnamed)
        state = state_of(core, _snapshot(slots, version, tally, counts), stores)
        if unnamed:
            return state.replace(index=_older_journals.evict_impossible(core, state))
        return state

    def _read_items(self, empty: BufferState) -> tuple[Stores, np.ndarray]:
        """Returns an empty state's storages with the items in them, and each slot's version."""
        history = self._history
        store = empty.store
        keys = empty.keys
        version = np.zeros(store.capacity, np.int32)
        held = np.flatnonzero(history.slots["serial"])
        in_file_order = held[np.argsort(history.offset[held])]
        for block in _in_blocks(in_file_order, history.block_size):
            records = history.read(block)
            version[block] = records["version"]
            store = _write_records(store, "items", records)
            if keys is not None:
                keys = _write_records(keys, "keys", records)
        return {"store": store, "keys": keys}, version

    @property
    def _history(self) -> History:
        return self._file.history

    def _check_buffer(self, buffer: Buffer) -> None:
        if self._file.closed:
            raise ValueError(
                f"The journal {self._file.path} is closed, or was opened before a fork."
            )
        if not isinstance(buffer, Buffer):
            raise ValueError(f"A journal is for a Buffer, not a {type(buffer).__name__}. Use save.")

    def _describe(self, buffer: Buffer, state: BufferState) -> Metadata:
        """Returns what the first frame must say. Raises if there is one, and it says otherwise."""
        metadata = _metadata.header("journal") | {"buffer": buffer._core.settings()}
        metadata |= _metadata.describe_fields(state)
        if saved := self._history.metadata:
            # A journal holds no weights, so these may be annealed.
            annealed = {name: metadata["buffer"][name] for name in leaf_names(buffer.sampler)}
            _metadata.check_settings(
                saved["buffer"] | annealed, metadata["buffer"], self._file.path
            )
            _metadata.check_fields(saved, state, self._file.path)
        return metadata

    def _check_lineage(self, state: BufferState, slots: np.ndarray, old: np.ndarray) -> None:
        """Raises if the state is behind the journal, or from another run.

        Items are told apart by their serial numbers, which another run would use again. `old` are
        the slots of the items that were added before the last append.
        """
        history = self._history
        added = int(state.index.table.counter("added"))
        continues = (
            added >= history.added
            and _rewrites(state) >= history.tally["rewrites"]
            and (slots["serial"][old] == history.slots["serial"][old]).all()
            and (slots["uses"][old] >= history.slots["uses"][old]).all()
        )
        if continues and not self._has_new_rewrites(state):
            spacing = max(1, ceil_div(len(old), min(_SPOT_CHECKS, history.block_size)))
            continues = not self._differs(state, old[::spacing]).any()
        if not continues:
            raise ValueError(
                f"state does not continue the history in {self._file.path}: it is behind it, was "
                f"resized, or is from another run. It has had {added:,} items added, and the "
                f"journal {history.added:,}. Start from restore(), or use a new journal."
            )

    def _rewritten(self, state: BufferState, old: np.ndarray) -> np.ndarray:
        """Returns those of the `old` slots whose fields `update_items` has changed."""
        if not len(old) or not self._has_new_rewrites(state):
            return old[:0]
        blocks = _in_blocks(old, self._history.block_size)
        return np.concatenate([block[self._differs(state, block)] for block in blocks])

    def _check_shares_an_item(self, old: np.ndarray, rewritten: np.ndarray) -> None:
        """Raises if the first state that this object meets differs in every older item."""
        all_differ = len(rewritten) == len(old)
        if all_differ and len(old) > _FEW_ITEMS and not self._has_been_used:
            raise ValueError(
                f"state shares no item with {self._file.path}, so it may be from another run. "
                "Start from restore(), or use a new journal. If update_items has changed them "
                "all, call restore() on this Journal once, and then append."
            )

    def _has_new_rewrites(self, state: BufferState) -> bool:
        return _rewrites(state) != self._history.tally["rewrites"]

    def _differs(self, state: BufferState, slots: np.ndarray) -> np.ndarray:
        """Returns whether each slot's item differs from its record, priorities aside."""
        now = self._records(state, slots)
        then = self._history.read(slots)
        now["priority"] = then["priority"]
        return _bytes_differ(now, then)

    def _records(self, state: BufferState, slots: np.ndarray) -> np.ndarray:
        """Returns the records of the items in these slots."""
        # The slots are padded to a power of two, since each length compiles once.
        min_length = min(_SPOT_CHECKS, self._history.block_size)
        padded = np.zeros(max(min_length, 1 << (len(slots) - 1).bit_length()), np.int32)
        padded[: len(slots)] = slots
        entries, items, keys = jax.device_get(_gather(state, padded))
        records = np.zeros(len(padded), self._history.record)
        records["slot"] = padded
        records["serial"] = np.asarray(entries.serial)
        records["priority"] = entries.priority
        records["version"] = entries.version
        for role, store in (("items", items), ("keys", keys)):
            for i, (_, rows) in enumerate(_metadata.leaves_by_name(store)):
                records[f"{role}_{i}"] = rows.reshape(len(rows), rows[0].size).view(np.uint8)
        return records[: len(slots)]


def _rewrites(state: BufferState) -> int:
    """Returns how often `update_items` has been called."""
    return int(state.index.table.counter("rewrites"))


def _slots_of(index: Index) -> np.ndarray:
    """Returns a `CHANGE` for each slot, which says what it holds."""
    serial, priority, uses = jax.device_get(_entries(index))
    slots = np.empty(len(priority), CHANGE)
    slots["serial"] = np.asarray(serial)
    slots["slot"] = np.arange(len(slots))
    slots["priority"] = priority
    slots["uses"] = uses
    return slots


def _changes(before: np.ndarray, now: np.ndarray, recorded: np.ndarray) -> np.ndarray:
    """Returns the changes that lead from `before` to `now`, once these slots have new records."""
    differs = _bytes_differ(before, now)
    differs[recorded] = now["uses"][recorded] != 0  # A record says all else.
    return now[differs]


def _tally(index: Index, num_changes: int) -> np.ndarray:
    """Returns the `TALLY` with which an append starts."""
    counts = np.asarray(index.table.counts)
    tally = np.zeros((), TALLY)
    tally["counts"] = counts[: len(STAT_NAMES)]
    tally["current_version"] = index.version
    tally["default_priority"] = index.table.max_priority
    tally["rewrites"] = counts[counter_index("rewrites")]
    tally["changes"] = num_changes
    return tally


def _snapshot(
    slots: np.ndarray, version: np.ndarray, tally: np.ndarray, counts: np.ndarray
) -> Snapshot:
    """Returns the snapshot of a buffer whose slots hold what these `CHANGE`s say."""
    held = np.flatnonzero(slots["serial"])
    oldest_first = held[np.argsort(slots["serial"][held])]
    free = np.flatnonzero(slots["serial"] == 0)
    snapshot = {
        "serial": int64_to_words(slots["serial"]),
        "priority": slots["priority"],
        "uses": slots["uses"],
        "version": version,
        "order": np.concatenate([oldest_first, free]).astype(np.int32),
        "counts": int64_to_words(counts),
        "rewrites": int64_to_words(tally["rewrites"]),
        "current_version": tally["current_version"],
        "default_priority": tally["default_priority"],
    }
    return jax.tree.map(jnp.array, snapshot)


def _bytes_differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    raw = np.dtype((np.void, first.itemsize))
    return first.view(raw) != second.view(raw)


def _in_blocks(slots: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (slots[start : start + size] for start in range(0, len(slots), size))


def _write_records(store: Storage, role: str, records: np.ndarray) -> Storage:
    """Returns the storage with the "items" or the "keys" of some records in their slots."""
    columns = [
        records[f"{role}_{i}"].copy().view(leaf.dtype).reshape(len(records), *leaf.shape)
        for i, (_, leaf) in enumerate(_metadata.leaves_by_name(store.item_spec))
    ]
    fields = jax.tree.leaves(_metadata.with_leaves_by_name(store.item_spec, columns))
    return store.write_block(records["slot"].copy(), dict(enumerate(fields)))


@compiled()
def _entries(index: Index) -> tuple[Count, Array, Array | int]:
    entries = index.table.read()
    uses = 0 if entries.uses is None else jnp.where(entries.stored, entries.uses, 0)
    return entries.serial, entries.priority, uses


@compiled()
def _gather(state: BufferState, slot: np.ndarray) -> tuple[Entries, PyTree, PyTree]:
    entries = state.index.table.read(jnp.asarray(slot))
    items = state.store.read(slot)
    return entries, items, None if state.keys is None else state.keys.read(slot)
