"""The clients that are connected: what each holds, and what each waits for.

Flight's threads write here what clients ask, and the `Feeder` carries it out. They never take the
`Stateful`'s lock, which a compilation or a save may hold for long, so heartbeats always get
through. Whoever needs both locks takes the `Stateful`'s first.
"""

import dataclasses
import secrets
import threading
import time
from concurrent.futures import Future

from jaxreplay._host.monitor import Monitor
from jaxreplay._service.intake import Chunk
from jaxreplay_client import _protocol
from jaxreplay_client._protocol import Caller, Progress, Sync


@dataclasses.dataclass
class Session:
    """A client that has been heard from within its timeout.

    Attributes:
        has_news: Its request waits on this.
        envs: The environment that it holds in each source. The dict is replaced, and never changed.
        seeking_since: Since when it has found no environment free, or None.
        trouble: Why its chunk or its save has failed, until the feeder next succeeds.
        told: Its last `Progress.settled` and `Progress.is_closed`.
        answers: To its queries, by their tickets, until it has fetched them.
    """

    timeout: float
    has_news: threading.Condition
    envs: dict[int, int] = dataclasses.field(default_factory=dict)
    heard_at: float = dataclasses.field(default_factory=time.monotonic)
    seeking_since: float | None = None
    trouble: str | None = None
    told: tuple[int, bool] = (0, False)
    answers: dict[int, Future[bytes]] = dataclasses.field(default_factory=dict)


class Roster:
    """Use it only under `lock`.

    Attributes:
        start: A random mark, by which a client can tell that the server was restarted.
        has_work: The feeder waits on this.
        chunks: At most one for each client, in the order in which they get their turns.
        moved: The clients whose environments may differ from those in the ledger.
        wanting_save: The clients that wait for a checkpoint.
        saved: Each client's `applied` in the last checkpoint, or None if the server keeps none.
    """

    def __init__(self, monitor: Monitor, num_envs: list[int], saved: dict[str, int] | None) -> None:
        self.start = secrets.randbits(62)
        self.lock = threading.RLock()
        self.has_work = threading.Condition(self.lock)
        self.sessions: dict[str, Session] = {}
        self.chunks: dict[str, Chunk] = {}
        self.moved: set[str] = set()
        self.wanting_save: set[str] = set()
        self.saved = saved
        self._monitor = monitor
        self._ledger = monitor.deferred.ledger
        self._num_envs = num_envs
        self._has_stopped = False
        for client, account in self._ledger.accounts.items():
            if account.envs:  # It keeps those if it comes back within its timeout.
                has_news = threading.Condition(self.lock)
                self.sessions[client] = Session(account.timeout, has_news, account.envs)

    # For Flight's threads.

    def hear(self, caller: Caller) -> Session:
        """Notes that a client is alive, and returns its session."""
        session = self.sessions.get(caller.client)
        if session is None:
            if len(self.sessions) >= _protocol.MAX_CLIENTS:
                raise ConnectionRefusedError(
                    f"The server has {_protocol.MAX_CLIENTS:,} clients, which is its limit."
                )
            session = Session(caller.timeout, threading.Condition(self.lock))
            self.sessions[caller.client] = session
        session.heard_at = time.monotonic()
        return session

    def join(self, caller: Caller) -> None:
        """Admits a new client. It gets the environment that it names at once, or is refused."""
        if caller.env is not None and caller.env not in range(max(self._num_envs)):
            raise ValueError(_no_such_env(caller.env, max(self._num_envs)))
        wants_env = caller.env in range(self._num_envs[0])
        holder = self._holders(source=0).get(caller.env) if wants_env else None
        if holder not in (None, caller.client):
            raise ValueError(self._describe_holder(caller.env, holder))
        session = self.hear(caller)
        if wants_env:
            self._seek_env(caller, session, source=0)

    def sync(self, caller: Caller, sync: Sync, chunk: Chunk | None) -> Progress:
        """Takes a client's news, and returns its progress once that has changed or time is up."""
        client = caller.client
        self._check_is_remembered(caller, sync)
        session = self.hear(caller)
        if sync.applied != self._ledger.applied(client):
            return self._report(client, session, has_left=False)

        if chunk is not None and self._seek_env(caller, session, chunk.source):
            self.chunks.setdefault(client, chunk)
        lacks_env = chunk is not None and session.seeking_since is not None
        has_unsaved_rows = self.settled(client) < sync.applied
        frees_env = sync.is_leaving and bool(session.envs)
        if frees_env:
            self._set_envs(client, session, {})
        wants_save = frees_env or (has_unsaved_rows and (sync.wants_save or sync.is_leaving))
        if wants_save and self.saved is not None:
            self.wanting_save.add(client)

        def is_served() -> bool:
            waits_for_feeder = any(client in work for work in self._work)
            return not (waits_for_feeder or lacks_env)

        if not is_served():
            self.has_work.notify()
            session.has_news.wait_for(lambda: is_served() or self._has_stopped, caller.wait)
        has_left = sync.is_leaving and is_served()
        if has_left:
            self.sessions.pop(client, None)
        return self._report(client, session, has_left)

    # For the feeder and the server.

    @property
    def needs_feeder(self) -> bool:
        return any(self._work)

    def settled(self, client: str) -> int:
        return self._ledger.applied(client) if self.saved is None else self.saved.get(client, 0)

    def envs(self, client: str) -> dict[int, int]:
        return self.sessions[client].envs if client in self.sessions else {}

    def tell(self, client: str, trouble: str | None = None) -> None:
        """Wakes a client's request, since the feeder has done something for it or failed to."""
        if session := self.sessions.get(client):
            session.trouble = trouble
            session.has_news.notify_all()

    def note_applied(self, client: str, applied: int, *, keeps_turn: bool) -> None:
        """Removes a chunk that is all applied. Any rest of one waits behind the others'."""
        chunk = self.chunks.get(client)
        if chunk is not None and chunk.end <= applied:
            del self.chunks[client]
        elif chunk is not None and not keeps_turn:
            self.chunks[client] = self.chunks.pop(client)
        self.tell(client)

    def remove_silent_clients(self) -> None:
        """Frees all that they hold. One that comes back sends its chunk again."""
        now = time.monotonic()
        for client, session in list(self.sessions.items()):
            if now - session.heard_at > session.timeout:
                self._set_envs(client, session, {})
                del self.sessions[client]
                self.chunks.pop(client, None)
                self.wanting_save.discard(client)

    def has_told_all(self) -> bool:
        """Returns whether each client knows all that it must before the server goes away."""
        sessions = self.sessions.items()
        return all(session.told == self._settled_and_closed(client) for client, session in sessions)

    def stop(self) -> None:
        self._has_stopped = True
        for session in self.sessions.values():
            session.has_news.notify_all()

    @property
    def _work(self) -> tuple[dict[str, Chunk], set[str], set[str]]:
        return self.chunks, self.moved, self.wanting_save

    def _settled_and_closed(self, client: str) -> tuple[int, bool]:
        return self.settled(client), self._monitor.closed

    def _report(self, client: str, session: Session, has_left: bool) -> Progress:
        session.told = self._settled_and_closed(client)
        settled, is_closed = session.told
        return Progress(
            start=self.start,
            applied=self._ledger.applied(client),
            settled=settled,
            has_chunk=client in self.chunks,
            has_left=has_left,
            is_closed=is_closed,
            trouble=session.trouble,
            num_clients=len(self.sessions),
        )

    def _check_is_remembered(self, caller: Caller, sync: Sync) -> None:
        """Raises for a client whose account has made way, since its rows might come twice."""
        had_account = sync.start == self.start and sync.applied > 0
        if had_account and caller.client not in self._ledger.accounts:
            raise ConnectionAbortedError("The server has forgotten this client. Connect anew.")

    # Environments.

    def _seek_env(self, caller: Caller, session: Session, source: int) -> bool:
        """Returns whether a client has the environment that it needs to add to a source.

        It may wait for one whose holder is silent, as after a restart of a whole job. It is refused
        once each holder has shown that it is alive.
        """
        num_envs = self._num_envs[source]
        if num_envs == 0 or source in session.envs:
            return True
        if caller.env is not None and caller.env not in range(num_envs):
            raise ValueError(_no_such_env(caller.env, num_envs))
        wanted = range(num_envs) if caller.env is None else [caller.env]
        holders = self._holders(source)
        free = next((env for env in wanted if env not in holders), None)
        if free is not None:
            self._set_envs(caller.client, session, session.envs | {source: free})
            session.seeking_since = None
            return True

        if session.seeking_since is None:
            session.seeking_since = time.monotonic()
        if any(self.sessions[holders[env]].heard_at < session.seeking_since for env in wanted):
            return False
        if caller.env is not None:
            raise ValueError(self._describe_holder(caller.env, holders[caller.env]))
        raise ValueError(f"No environment is free: each of the buffer's {num_envs} has a client.")

    def _holders(self, source: int) -> dict[int | None, str]:
        sessions = self.sessions.items()
        return {each.envs[source]: client for client, each in sessions if source in each.envs}

    def _set_envs(self, client: str, session: Session, envs: dict[int, int]) -> None:
        if envs != session.envs:
            session.envs = envs
            self.moved.add(client)
            self.has_work.notify()

    def _describe_holder(self, env: int | None, holder: str) -> str:
        session = self.sessions[holder]
        silence = time.monotonic() - session.heard_at
        return (
            f"env={env} is taken by another client, which was heard from {silence:.0f} s ago. It "
            f"is free once that closes, or is silent for {session.timeout:g} s."
        )


def _no_such_env(env: int, num_envs: int) -> str:
    if num_envs == 0:
        return f"env is {env}, but only a trajectory or sequence buffer has environments."
    return f"env is {env}, but must be from 0 to {num_envs - 1}."
