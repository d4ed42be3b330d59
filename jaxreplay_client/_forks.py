"""Keeps a forked process away from gRPC, whose threads it lacks. Any use of it would hang."""

import ctypes
import os
import weakref

_ADVICE = (
    "This process was forked from one that has used a jaxreplay client or server, which do not "
    "survive a fork. Start it with multiprocessing.get_context('spawn'), and connect in it."
)

_flight_objects: weakref.WeakSet[object] = weakref.WeakSet()
_has_started_grpc = False
_has_inherited_grpc = False


def register(owner: object) -> None:
    """Notes an object that holds a Flight client or server. Raises in a forked process."""
    global _has_started_grpc
    check()
    _has_started_grpc = True
    _flight_objects.add(owner)


def check() -> None:
    if _has_inherited_grpc:
        raise RuntimeError(_ADVICE)


def is_forked() -> bool:
    return _has_inherited_grpc


def _after_fork() -> None:
    global _has_inherited_grpc
    _has_inherited_grpc = _has_started_grpc
    for owner in _flight_objects:  # They are never freed here, since their destructors would hang.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(after_in_child=_after_fork)
