"""Decodes a client's request, checks it, and hands it to the roster or the answers."""

from typing import Any

from jaxreplay._base import checks
from jaxreplay._service.answers import Answers
from jaxreplay._service.intake import Intake
from jaxreplay._service.roster import Roster
from jaxreplay_client import _messages, _protocol
from jaxreplay_client._messages import Header, Message
from jaxreplay_client._protocol import Caller, Query, Sync

_MAX_NAME_LENGTH = 64
_MAX_ROW_NUMBER = 2**62


class Requests:
    """Flight's threads call it, any number at once."""

    def __init__(self, intakes: list[Intake], roster: Roster, answers: Answers) -> None:
        self._intakes = intakes
        self._roster = roster
        self._answers = answers

    def respond(self, action: str, body: Any) -> bytes:
        """Returns the reply. An error is a reply too, since Flight's own would hold a traceback."""
        try:
            header, arrays = self._carry_out(action, body)
        except Exception as error:
            return _messages.encode(_protocol.describe_error(error))
        return _messages.encode(header, arrays)

    def _carry_out(self, action: str, body: Any) -> Message:
        _protocol.check_size(len(body))
        header, arrays = _messages.decode(body)
        _protocol.check_version(header)
        caller = _checked_caller(header)
        if action == "join":
            return self._join(caller)
        if action == "sync":
            return self._sync(caller, _protocol.read(Sync, header.get("sync")), arrays)
        if action == "query":
            query = _protocol.read(Query, header.get("query"))
            return self._answers.next_piece(caller, query, arrays)
        raise ValueError(f"The server has no action {action!r:.40}.")

    def _join(self, caller: Caller) -> Message:
        with self._roster.lock:
            self._roster.join(caller)
        return Message({"sources": [intake.source.describe() for intake in self._intakes]}, {})

    def _sync(self, caller: Caller, sync: Sync, arrays: _messages.Arrays) -> Message:
        chunk = None
        if sync.first is not None:
            first = checks.whole_number("first", sync.first, least=0, most=_MAX_ROW_NUMBER)
            source = checks.whole_number("source", sync.source, 0, len(self._intakes) - 1)
            chunk = self._intakes[source].read(first, arrays)
            if chunk.end <= sync.applied or sync.is_leaving:
                raise ValueError("The chunk comes out of turn.")
        with self._roster.lock:
            progress = self._roster.sync(caller, sync, chunk)
        return Message(progress._asdict(), {})


def _checked_caller(header: Header) -> Caller:
    caller = _protocol.read(Caller, header.get("caller"))
    if len(caller.client) > _MAX_NAME_LENGTH:
        raise ValueError("The message has no valid client.")
    wait = min(_protocol.checked_wait(caller.wait), _protocol.MAX_WAIT)
    return caller._replace(timeout=_protocol.checked_timeout(caller.timeout), wait=wait)
