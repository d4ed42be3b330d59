"""Answers clients' queries: for the parameters, for a sample, and to update priorities.

Each is worked out in a thread of its own, and kept as bytes until its client has fetched them all.
So Flight's threads never wait for the buffer, and an answer may be larger than a message.
"""

import concurrent.futures
import functools
import math
import threading
from typing import NamedTuple

import jax
import numpy as np

from jaxreplay._backend.versions import enable_x64, is_x64_enabled
from jaxreplay._base import checks
from jaxreplay._base.batch import Ids
from jaxreplay._base.count import Count
from jaxreplay._common.pytrees import PyTree
from jaxreplay._host.stateful import Stateful
from jaxreplay._service.intake import named_arrays, travel_dtype
from jaxreplay._service.roster import Roster
from jaxreplay._wrappers.bucketed import Bucketed
from jaxreplay._wrappers.mixed_engine import MixedBatch
from jaxreplay_client import _messages, _protocol
from jaxreplay_client._messages import Arrays, Header, Message
from jaxreplay_client._protocol import Caller, Piece, Query

_MAX_OPEN_QUERIES = 16  # For each client. Past that, the answer to its earliest is dropped.
_NOTHING_TO_SAMPLE = "Nothing can be sampled from the server's buffer yet. To wait, pass timeout=."


class _ParametersArguments(NamedTuple):
    newer_than: int | None
    seconds: float | int


class _SampleArguments(NamedTuple):
    shape: list
    bucket: int | None
    has_timeout: bool
    seconds: float | int


class _Publication(NamedTuple):
    version: int
    body: bytes


class Answers:
    def __init__(self, replay: Stateful, roster: Roster) -> None:
        self._replay = replay
        self._roster = roster
        self._x64 = is_x64_enabled()  # `enable_x64` is thread-local, so it is passed to threads.
        self._publication: _Publication | None = None
        self._has_published = threading.Condition()
        self._threads = concurrent.futures.ThreadPoolExecutor(
            _protocol.MAX_CLIENTS, "jaxreplay-answer"
        )

    @property
    def version(self) -> int | None:
        """That of the latest parameters."""
        return None if self._publication is None else self._publication.version

    def publish(self, params: PyTree, version: int) -> None:
        body = _messages.encode({"version": version}, named_arrays(params, "params"))
        with self._has_published:
            self._publication = _Publication(version, body)
            self._has_published.notify_all()

    def next_piece(self, caller: Caller, query: Query, arrays: Arrays) -> Message:
        """Returns the next piece of an answer, or says that it is not ready."""
        offset = checks.whole_number("offset", query.offset, least=0)
        with self._roster.lock:
            answers = self._roster.hear(caller).answers
            if query.ticket not in answers:
                offset = 0
                arrays = {path: array.copy() for path, array in arrays.items()}  # To align them.
                answers[query.ticket] = self._threads.submit(self._answer, query, arrays)
            answer = answers[query.ticket]
            if len(answers) > _MAX_OPEN_QUERIES:
                del answers[next(iter(answers))]

        if concurrent.futures.wait([answer], caller.wait).not_done:
            return Message(Piece(offset=0, size=None)._asdict(), {})
        end = offset + _protocol.PIECE_BYTES
        if answer.exception() is not None or end >= len(answer.result()):
            with self._roster.lock:
                answers.pop(query.ticket, None)
        body = np.frombuffer(answer.result(), np.uint8)
        return Message(Piece(offset, len(body))._asdict(), {(): body[offset:end]})

    def close(self) -> None:
        self._threads.shutdown(wait=False)  # Each ends within a second, once it has the lock.

    def _answer(self, query: Query, arrays: Arrays) -> bytes:
        with enable_x64(self._x64):
            if query.method == "parameters":
                return self._parameters(query.arguments)
            if query.method == "sample":
                return self._sample(query.arguments)
            if query.method == "update_priorities":
                return self._update_priorities(arrays)
        raise ValueError(f"The server has no method {query.method!r:.40}.")

    def _parameters(self, arguments: Header) -> bytes:
        newer_than, seconds = _protocol.read(_ParametersArguments, arguments)

        def body_if_new() -> bytes | None:
            latest = self._publication
            if latest is None or (newer_than is not None and latest.version <= newer_than):
                return None
            return latest.body

        with self._has_published:
            body = self._has_published.wait_for(body_if_new, _capped_wait(seconds))
        if body is None:
            newer = "" if newer_than is None else f" newer than version {newer_than}"
            raise TimeoutError(f"the server has published no parameters{newer}.")
        return body

    def _sample(self, arguments: Header) -> bytes:
        shape, bucket, has_timeout, seconds = _protocol.read(_SampleArguments, arguments)
        n = shape[0] if len(shape) == 1 else tuple(shape)
        num_rows = math.prod(checks.sample_shape(n))
        if num_rows * self._bytes_per_row > _protocol.MAX_SAMPLE_BYTES:
            most = _protocol.MAX_SAMPLE_BYTES // self._bytes_per_row
            raise ValueError(
                f"n is {n}, but a client's sample takes at most {_protocol.MAX_SAMPLE_BYTES:,} "
                f"bytes, which is {most:,} rows."
            )
        waits = has_timeout or self._replay._monitor.limit is not None
        where: Header = {} if bucket is None else {"bucket": bucket}
        try:
            batch = self._replay.sample(n, timeout=_capped_wait(seconds) if waits else 0, **where)
        except TimeoutError as error:
            if not waits:
                raise RuntimeError(_NOTHING_TO_SAMPLE) from None
            _, _, obstacle = str(error).partition(", ")  # The client puts its own seconds first.
            raise TimeoutError(obstacle) from None

        serial = batch.ids.serial
        fields = {
            "data": batch.data,
            "valid": batch.valid,
            "ids": {"slot": batch.ids.slot, "high": serial.high, "low": serial.low},
            "probability": batch.probability,
            "priority": batch.priority,
            "version": batch.version,
            "source": batch.source if isinstance(batch, MixedBatch) else None,
            "_bias": batch._bias,
        }
        start = np.array(self._roster.start, np.int64)
        return _messages.encode({}, named_arrays(fields, "batch") | {("ids", "start"): start})

    def _update_priorities(self, arrays: Arrays) -> bytes:
        fields = _messages.nested(arrays)
        slot = checks.typed(fields["slot"], np.dtype(np.int32), "ids")
        high = checks.per_row(fields["high"], np.uint32, "ids", slot.shape)
        low = checks.per_row(fields["low"], np.uint32, "ids", slot.shape)
        priorities = checks.per_row(fields["priorities"], np.float32, "priorities", slot.shape)
        is_of_this_start = fields["start"] == self._roster.start
        # With one axis, few shapes are compiled.
        columns = np.broadcast_arrays(slot, high, low, priorities, is_of_this_start)
        slot, high, low, priorities, mask = jax.tree.map(np.ravel, list(columns))
        ids = Ids(slot, Count(high, low))
        self._replay.update_priorities(ids, priorities, mask=mask)
        return _messages.encode({})

    @functools.cached_property
    def _bytes_per_row(self) -> int:
        buffer = self._replay.buffer
        where = {"bucket": 0} if isinstance(buffer, Bucketed) else {}
        sample_one = functools.partial(buffer.sample, n=1, **where)
        batch = jax.eval_shape(sample_one, self._replay._state_spec, jax.random.key(0))
        fields = jax.tree.leaves(batch)
        return sum(field.size * travel_dtype(field.dtype).itemsize for field in fields)


def _capped_wait(seconds: float) -> float:
    return min(checks.seconds("seconds", seconds), _protocol.MAX_WAIT)
