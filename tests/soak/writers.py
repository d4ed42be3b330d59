"""The three ways to write a buffer: what a child process calls, and how the result is opened.

Children are forked from a process that has imported this, so an import must not start XLA.
"""

import gc
import os
import time
import warnings

import jax
import numpy as np

import jaxreplay as jxr

BUFFER, EXAMPLE = jxr.prioritized(32), np.arange(2000, dtype=np.int32)


def rows_of(names):
    """The arguments of an add. No two names give the same item."""
    names = np.int32(names)
    return names[:, None] * EXAMPLE[None], {"priority": np.float32(names % 7), "version": names}


def added(state, names):
    items, per_row = rows_of(names)
    return BUFFER.add(state, items, **per_row)


class Save:
    name = "jxr.save"

    def prepare(self, state, adds):
        """What the child is sent. Making the states here spares it the tracing of an add."""
        return jax.device_get([state := added(state, names) for names in adds])

    def calls(self, path, rehearsal, states):
        """Yields each call that may be killed, after one to `rehearsal` that compiles it."""
        states = jax.device_put(states)
        jxr.save(rehearsal, BUFFER, states[0], extras=0)
        for state in states:
            extras = int(BUFFER.stats(state).added)
            yield lambda state=state, extras=extras: jxr.save(path, BUFFER, state, extras=extras)

    def open(self, path):
        """The state, and whether a write had left something unfinished on the disk."""
        leftovers = len(list(path.glob("arrays-*")))
        try:
            state = jxr.load(path, BUFFER, EXAMPLE)
        except FileNotFoundError:
            return BUFFER.init(EXAMPLE), leftovers > 0
        assert jxr.saving.load_extras(path, 0) == int(BUFFER.stats(state).added)
        return state, leftovers > 1


class StatefulSave(Save):
    """The child loads the checkpoint itself, and streams its saves from host memory."""

    name = "Stateful.save"

    def prepare(self, state, adds):
        return int(BUFFER.stats(state).added), adds

    def calls(self, path, rehearsal, job):
        (count, adds), replay = job, jxr.Stateful(BUFFER, EXAMPLE, storage=jxr.HostStorage())
        if count:
            replay.load(path)
        replay.save(rehearsal, extras=0)
        for names in adds:
            items, per_row = rows_of(names)
            replay.add(items, **per_row)
            len(replay)  # Or the save would compile the deferred add, and every kill land there.
            count += len(names)
            yield lambda count=count: replay.save(path, extras=count)


class Append(Save):
    name = "Journal.append"

    def calls(self, path, rehearsal, states):
        states = jax.device_put(states)
        with jxr.Journal(rehearsal) as journal:
            for state in states[:2]:
                journal.append(BUFFER, state)
        journal = jxr.Journal(path)
        for state in states:
            yield lambda state=state: journal.append(BUFFER, state)

    def open(self, path):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            journal = jxr.Journal(path)
        with journal:
            return journal.restore(BUFFER, EXAMPLE), any("torn" in str(w.message) for w in caught)


def child(writer, path, rehearsal, job, parent):
    """Tells the parent of each call just before it begins, and just after it returns."""
    gc.disable()
    for call in writer.calls(path, rehearsal, job):
        parent.send(time.monotonic())
        call()
        parent.send(time.monotonic())
    parent.send(None)
    parent.poll(None)  # It is killed, or its parent has gone.
    os._exit(1)
