"""The thread that carries out what the roster holds: it adds chunks, ends episodes and saves.

It changes the buffer and the ledger together, under the `Stateful`'s lock. So a checkpoint holds
exactly those rows of each client that its account has counted.
"""

import itertools
import logging
import pathlib
import threading
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import numpy as np

from jaxreplay._backend.versions import enable_x64, is_x64_enabled
from jaxreplay._common.pytrees import flatten
from jaxreplay._host.ledger import Account
from jaxreplay._host.stateful import Stateful
from jaxreplay._host.waits import NOT_YET, NotYet, Wait
from jaxreplay._service.intake import Chunk, Intake
from jaxreplay._service.roster import Roster
from jaxreplay_client import _protocol

MAX_ACCOUNTS = 10_000  # Past that, those of the earliest clients that have left make way.

_SECONDS_PER_ROUND = 0.1  # It looks so often for silent clients, and for chunks that are not held.
_SECONDS_TO_RETRY = 0.5

_log = logging.getLogger("jaxreplay")


class _Pending(NamedTuple):
    """Rows that one client waits to have added."""

    client: str
    chunk: Chunk
    envs: dict[int, int]

    @property
    def env(self) -> int | None:
        return self.envs.get(self.chunk.source)

    def can_share_add_with(self, other: "_Pending") -> bool:
        has_same_target = (self.chunk.source, self.env) == (other.chunk.source, other.env)
        has_same_fields = flatten(self.chunk.rows)[1] == flatten(other.chunk.rows)[1]
        return has_same_target and has_same_fields


class Feeder:
    """Runs from `start` until `stop`.

    Attributes:
        num_rows: How many rows it has offered to the buffer.
        num_adds: In how many adds.
        num_saves: How many checkpoints it has written.
    """

    def __init__(
        self,
        replay: Stateful,
        intakes: list[Intake],
        roster: Roster,
        checkpoint: pathlib.Path | None,
    ) -> None:
        self.num_rows = 0
        self.num_adds = 0
        self.num_saves = 0
        self._replay = replay
        self._monitor = replay._monitor
        self._flow = replay._monitor.flow
        self._ledger = replay._monitor.deferred.ledger
        self._intakes = intakes
        self._roster = roster
        self._checkpoint = checkpoint
        self._x64 = is_x64_enabled()  # `enable_x64` is thread-local, so it is passed to the thread.
        self._lacking_room: set[str] = set()  # The clients of whom `FlowControl` has a record.
        self._last_trouble: str | None = None
        self._should_stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="jaxreplay-feeder", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Returns once the thread has finished the add or the save that it is making."""
        self._should_stop.set()
        with self._roster.lock:
            self._roster.has_work.notify()
        self._thread.join()

    def save(self) -> None:
        """Writes a checkpoint, and lets clients forget the rows that it has."""
        assert self._checkpoint is not None
        roster = self._roster
        # A signal handler that saves may have interrupted JAX while it traced something else.
        with jax.core.eval_context(), self._monitor.locked():
            with roster.lock:
                served = set(roster.wanting_save)
            self._record_envs()
            self._replay.save(self._checkpoint)
            with roster.lock:
                self.num_saves += 1
                roster.saved = self._ledger.applied_by_client()
                roster.wanting_save -= served
                for client in served:
                    roster.tell(client)

    def _run(self) -> None:
        roster = self._roster
        with enable_x64(self._x64):
            while not self._should_stop.is_set():
                with roster.lock:
                    if not roster.needs_feeder:
                        roster.has_work.wait(_SECONDS_PER_ROUND)
                    roster.remove_silent_clients()
                if roster.chunks or roster.moved:
                    self._try(self._feed, "add the rows", waiting=roster.chunks)
                if roster.wanting_save:
                    self._try(self.save, "save", waiting=roster.wanting_save)
                self._forget_lack_of_room(self._lacking_room - set(roster.chunks))
        self._forget_lack_of_room(self._lacking_room)

    def _try(self, work: Callable[[], None], purpose: str, waiting: Collection[str]) -> None:
        """Does some work. If that fails, as on a full disk, all stays as it is for another try."""
        try:
            work()
        except Exception as error:
            trouble = f"The server cannot {purpose}. {error}"
            if trouble != self._last_trouble:
                _log.error(trouble)
                self._last_trouble = trouble
            with self._roster.lock:
                for client in waiting:
                    self._roster.tell(client, trouble)
            self._should_stop.wait(_SECONDS_TO_RETRY)

    # Adding.

    def _feed(self) -> None:
        """Makes one add, unless the buffer holds all chunks back for a whole round."""

        def attempt(wait: Wait) -> bool | NotYet:
            pending = self._record_envs()
            admitted = [] if self._monitor.closed else self._admit(pending)
            if admitted:
                self._add(admitted)
            is_held_back = bool(pending) and not admitted
            return NOT_YET if is_held_back and not wait.is_late else True

        self._monitor.wait_until(attempt, time.monotonic() + _SECONDS_PER_ROUND)

    def _admit(self, pending: list[_Pending]) -> list[_Pending]:
        """Returns the rows of the next add: the earliest that may go ahead, and their like."""
        num_allowed = self._flow.rows_within_limit(sum(each.chunk.length for each in pending))
        admitted: list[_Pending] = []
        buckets: np.ndarray = np.zeros(0)  # That of each admitted row.
        for each in pending:
            if admitted and not each.can_share_add_with(admitted[0]):
                continue
            source = self._intakes[each.chunk.source].source
            most = min(num_allowed, _protocol.rows_per_chunk(source.row_bytes))
            if len(buckets) >= most:
                break
            first = max(each.chunk.first, self._ledger.applied(each.client))
            chunk = each.chunk.between(first, first + most - len(buckets))
            own_buckets = chunk.rows.route if source.route == "bucket" else np.zeros(chunk.length)
            with_own = np.concatenate([buckets, own_buckets])
            num_rows = self._flow.rows_with_room(chunk.source, with_own, each.client)
            if num_rows == 0:
                self._lacking_room.add(each.client)
            elif num_rows > len(buckets):
                chunk = chunk.between(first, first + num_rows - len(buckets))
                admitted.append(each._replace(chunk=chunk))
                buckets = with_own[:num_rows]
        return admitted

    def _add(self, admitted: list[_Pending]) -> None:
        for each in admitted:
            follows_a_drop = each.chunk.first > self._ledger.applied(each.client)
            if follows_a_drop:
                self._end_episodes(each.envs)
        rows = jax.tree.map(_join, *(each.chunk.rows for each in admitted))
        rows = rows._replace(mask=np.array(True))
        if admitted[0].env is not None:
            rows = rows._replace(route=np.array(admitted[0].env, np.int32))
        num_rows = sum(each.chunk.length for each in admitted)
        source = admitted[0].chunk.source
        self._replay._adders[source].add_admitted(rows, num_rows)
        self._forget_lack_of_room({each.client for each in admitted})

        # If clients took turns within their groups, more might be open than the buffer allows.
        has_groups = self._intakes[source].source.route == "group"
        roster = self._roster
        with roster.lock:
            self.num_rows += num_rows
            self.num_adds += 1
            for client, chunk, _ in admitted:
                self._update_account(client, applied=chunk.end)
                roster.note_applied(client, chunk.end, keeps_turn=has_groups)

    def _forget_lack_of_room(self, clients: set[str]) -> None:
        for client in clients:
            self._flow.forget(client)
        self._lacking_room = self._lacking_room - clients

    # The ledger.

    def _record_envs(self) -> list[_Pending]:
        """Ends the episode of each environment that has changed hands, and notes who has it.

        Returns the chunks that were waiting at that moment, and so have their environments.
        """
        if self._ledger.is_for_another_state:  # The clients' next steps do not follow on from it.
            for account in self._ledger.accounts.values():
                self._end_episodes(account.envs)
            self._ledger.is_for_another_state = False
        roster = self._roster
        with roster.lock:
            moved = {client: roster.envs(client) for client in roster.moved}
            chunks = roster.chunks.items()
            pending = [_Pending(client, chunk, roster.envs(client)) for client, chunk in chunks]
        for client, envs in moved.items():
            for source, env in envs.items() ^ self._ledger.envs(client).items():
                self._end_episodes({source: env})
            with roster.lock:
                self._update_account(client, envs=envs)
                if roster.envs(client) == envs:
                    roster.moved.discard(client)
                    roster.tell(client)
        return pending

    def _end_episodes(self, envs: dict[int, int]) -> None:
        for source, env in envs.items():
            is_ended = np.arange(self._intakes[source].num_envs) == env
            self._replay.end_episodes(is_ended, source=source)

    def _update_account(
        self, client: str, *, applied: int | None = None, envs: dict[int, int] | None = None
    ) -> None:
        """Changes what is given of a client's account. Call it under both locks."""
        ledger = self._ledger
        sessions = self._roster.sessions
        ledger.accounts[client] = Account(
            applied=ledger.applied(client) if applied is None else applied,
            envs=ledger.envs(client) if envs is None else envs,
            timeout=sessions[client].timeout if client in sessions else _protocol.MAX_WAIT,
        )
        num_surplus = max(len(ledger.accounts) - MAX_ACCOUNTS, 0)
        gone = (name for name in ledger.accounts if name not in sessions and not ledger.envs(name))
        for name in list(itertools.islice(gone, num_surplus)):
            del ledger.accounts[name]


def _join(*fields: np.ndarray) -> np.ndarray:
    return fields[0] if len(fields) == 1 else np.concatenate(fields)
