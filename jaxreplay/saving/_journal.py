"""`Journal`: a buffer's items, written once each as they come, and what becomes of them."""

import dataclasses
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from typing_extensions import Self

from jaxreplay._backend.jit import compiled
from jaxreplay._base.stats import words
from jaxreplay._buffers.buffer import Buffer
from jaxreplay._buffers.changes import engine_of
from jaxreplay._buffers.snapshot import state_of
from jaxreplay._buffers.state import BufferState, Index
from jaxreplay._common import disk
from jaxreplay._common.pytrees import PyTree, leaf_names
from jaxreplay._storage.storage import Storage
from jaxreplay.saving import _about, _older_journals
from jaxreplay.saving._about import About
from jaxreplay.saving._history import CHANGE, TALLY, History
from jaxreplay.saving._journal_file import JournalFile

_SPOT_CHECKS = 16
_FEW_ITEMS = 8  # An ordinary write-back may well change all of so few, so that proves nothing.
_COUNTERS = ["counts", "current_version", "default_priority", "rewrites"]  # Of a tally.


class Appended(NamedTuple):
    written: int
    missed: int  # items that came and left between two appends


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
            engine_of(buffer).check(state)
            about = self._describe(buffer, state)
            if self._history.about is None:
                self._file.append(lambda: [_about.encode(about)])
            slots = _slots_of(state.index)
            history = self._history
            old = np.flatnonzero((slots["serial"] > 0) & (slots["serial"] <= history.added))
            self._check_lineage(state, slots, old)
            rewritten = self._rewritten(state, old)
            self._check_shares_an_item(old, rewritten)

            new = np.flatnonzero(slots["serial"] > history.added)
            new = new[np.argsort(slots["serial"][new])]
            missed = int(state.index.table.added) - history.added - len(new)
            recorded = np.concatenate([rewritten, new])
            changes = _changes(history.slots, slots, recorded)
            tally = _tally(state.index, len(changes))

            def payload() -> Iterator[Any]:
                yield tally.tobytes()
                for block in _in_blocks(recorded, history.block):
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
            held = np.flatnonzero(slots["serial"])
            stores = state.stores
            version = np.zeros(buffer.capacity, np.int32)
            for block in _in_blocks(held[np.argsort(history.offset[held])], history.block):
                records = history.read(block)
                version[block] = records["version"]
                stores = {
                    role: stores[role] and _put(stores[role], name, records)
                    for role, name in (("store", "items"), ("keys", "keys"))
                }

        oldest_first = held[np.argsort(slots["serial"][held])]
        free = np.flatnonzero(slots["serial"] == 0)
        unnamed = _older_journals.unnamed_removals(tally["counts"], len(held))
        snapshot = {
            "serial": words(slots["serial"]),
            "priority": slots["priority"],
            "uses": slots["uses"],
            "version": version,
            "order": np.concatenate([oldest_first, free]).astype(np.int32),
            "counts": words(_older_journals.without_removals(tally["counts"], unnamed)),
            "cuts": words(tally["rewrites"]),  # Their place among the counts.
            "current_version": tally["current_version"],
            "default_priority": tally["default_priority"],
        }
        core = engine_of(buffer)
        state = state_of(core, jax.tree.map(jnp.array, snapshot), stores)
        if unnamed:
            return dataclasses.replace(state, index=_older_journals.evict_impossible(core, state))
        return state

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

    def _describe(self, buffer: Buffer, state: BufferState) -> About:
        """What the first frame must say, checked against what it says."""
        about = _about.header("journal") | {"buffer": engine_of(buffer).settings()}
        about |= _about.fields(state)
        if saved := self._history.about:
            # A journal holds no weights, so these may be annealed.
            annealed = {name: about["buffer"][name] for name in leaf_names(buffer.sampler)}
            _about.check_settings(saved["buffer"] | annealed, about["buffer"], self._file.path)
            _about.check_fields(saved, state, self._file.path)
        return about

    def _check_lineage(self, state: BufferState, slots: np.ndarray, old: np.ndarray) -> None:
        """Raises if the state is behind the journal, or from another run.

        Items are told apart by their serial numbers, which another run would use again. `old` are
        the slots of the items that were added before the last append.
        """
        history = self._history
        added = int(state.index.table.added)
        continues = (
            added >= history.added
            and _rewrites(state) >= history.tally["rewrites"]
            and (slots["serial"][old] == history.slots["serial"][old]).all()
            and (slots["uses"][old] >= history.slots["uses"][old]).all()
        )
        if continues and not self._has_new_rewrites(state):
            spacing = max(1, -(-len(old) // min(_SPOT_CHECKS, history.block)))
            continues = not self._differs(state, old[::spacing]).any()
        if not continues:
            raise ValueError(
                f"state does not continue the history in {self._file.path}: it is behind it, or "
                f"from another run. It has had {added:,} items added, and the journal "
                f"{history.added:,}. Start from restore(), or use a new journal."
            )

    def _rewritten(self, state: BufferState, old: np.ndarray) -> np.ndarray:
        """Returns those of the `old` slots whose fields `update_items` has changed."""
        if not len(old) or not self._has_new_rewrites(state):
            return old[:0]
        blocks = _in_blocks(old, self._history.block)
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
        least = min(_SPOT_CHECKS, self._history.block)
        # Padded to a power of two, since each length compiles once.
        padded = np.zeros(max(least, 1 << (len(slots) - 1).bit_length()), np.int32)
        padded[: len(slots)] = slots
        entries, items, keys = jax.device_get(_gather(state, padded))
        records = np.zeros(len(padded), self._history.record)
        records["slot"], records["serial"] = padded, np.asarray(entries.serial)
        records["priority"], records["version"] = entries.priority, entries.version
        for role, store in (("items", items), ("keys", keys)):
            for i, (_, rows) in enumerate(_about.named(store)):
                records[f"{role}_{i}"] = rows.reshape(len(rows), rows[0].size).view(np.uint8)
        return records[: len(slots)]


def _rewrites(state: BufferState) -> int:
    """Returns how often `update_items` has been called."""
    return int(state.index.table.counts[-1])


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


def _tally(index: Index, changes: int) -> np.ndarray:
    counts = np.asarray(index.table.counts)
    return np.array((counts[:-1], index.version, index.table.largest, counts[-1], changes), TALLY)


def _bytes_differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    raw = np.dtype((np.void, first.itemsize))
    return first.view(raw) != second.view(raw)


def _in_blocks(slots: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (slots[start : start + size] for start in range(0, len(slots), size))


def _put(store: Storage, role: str, records: np.ndarray) -> Storage:
    columns = [
        records[f"{role}_{i}"].copy().view(leaf.dtype).reshape(len(records), *leaf.shape)
        for i, (_, leaf) in enumerate(_about.named(store.like))
    ]
    fields = jax.tree.leaves(_about.refill(store.like, columns))
    return store.write_block(records["slot"].copy(), dict(enumerate(fields)))


@compiled()
def _entries(index: Index) -> PyTree:
    entries = index.table.read()
    uses = 0 if entries.uses is None else jnp.where(entries.stored, entries.uses, 0)
    return entries.serial, entries.priority, uses


@compiled()
def _gather(state: BufferState, slot: Any) -> PyTree:
    return (
        state.index.table.read(slot),
        state.store.read(slot),
        state.keys and state.keys.read(slot),
    )
