"""Chooses the draws that share one compiled call with the writes before them."""

from jaxreplay._host.calls import DrawKind, Program
from jaxreplay._host.keys import KeyImpl
from jaxreplay._host.writes import Run

_MAX_PROGRAMS = 4
_MAX_RUNS = 2  # Such as an update and some adds.


class Fusion:
    """Fuses only the first few combinations that come twice, as each takes a second to compile."""

    def __init__(self) -> None:
        self._seen: set[Program] = set()
        self._fused: set[Program] = set()

    def program_for(
        self, runs: tuple[Run, ...], kind: DrawKind, key_impl: KeyImpl
    ) -> Program | None:
        """Returns the program for these writes and this draw, or None if they must run apart."""
        program = Program.of(runs, kind, key_impl)
        if program in self._fused:
            return program
        # A `take` or `pop` gains from donation even with no writes, since it works on the tree.
        gains_nothing = not runs and kind.method == "sample"
        if gains_nothing or len(runs) > _MAX_RUNS or len(self._fused) == _MAX_PROGRAMS:
            return None
        if program not in self._seen:
            self._seen.add(program)
            return None
        self._fused.add(program)
        return program
