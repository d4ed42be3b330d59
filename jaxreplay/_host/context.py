"""Where a `Stateful` may be called from, and under which of JAX's settings."""

import contextlib
import operator
import os
import weakref
from collections.abc import Iterator

import jax

from jaxreplay._backend.versions import may_be_tracing
from jaxreplay._common.pytrees import PyTree, is_traced

OTHER_PROCESS = (
    "A Stateful belongs to the process that made it, and another process would only change a copy. "
    "Call jaxreplay.serve in that process, and jaxreplay_client.connect in this one. "
    "Threads can share a Stateful, and save and load can move one."
)

_probe = jax.jit(lambda: 0)  # Under `jit` or `scan` this gives a tracer, but not under `grad`.


class Process:
    """Knows whether this is still the process that made it, without asking the system."""

    def __init__(self) -> None:
        self.is_other = False
        _PROCESSES.add(self)


def _note_fork() -> None:
    for process in _PROCESSES:
        process.is_other = True


_PROCESSES: weakref.WeakSet[Process] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(after_in_child=_note_fork)


def check_not_tracing() -> None:
    """Raises in code that is traced once and then run many times, without its side effects."""
    if may_be_tracing():
        refuse_tracers(_probe())


def refuse_tracers(values: PyTree) -> None:
    """Raises if any of the values is traced."""
    if is_traced(values):
        raise ValueError("Stateful cannot be used in traced code. Use the buffer's pure methods.")


# All of these are off by default. JAX would raise for a NaN, which in an item is data, or for a
# transfer, after the state was donated. And it would take the state to another default device.
_HARMFUL_SETTINGS = (
    jax.debug_nans,
    jax.debug_infs,
    jax.transfer_guard_host_to_device,
    jax.transfer_guard_device_to_host,
    jax.default_device,
)
_value_of = operator.attrgetter("value")


def has_harmful_settings() -> bool:
    """Returns whether this thread needs `harmless_settings`, which takes longer to enter."""
    return any(map(_value_of, _HARMFUL_SETTINGS))


@contextlib.contextmanager
def harmless_settings() -> Iterator[None]:
    """Turns off those of JAX's settings that could lose or move a state."""
    with (
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        jax.default_device(None),
    ):
        yield
