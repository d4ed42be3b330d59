"""The few benchmarks of `make gpu`. They need no peer, and race those that are installed."""

from collections.abc import Iterator

import cycle
import stateful
from race import Result, show

CYCLES = [
    "Prioritized, 2^20",
    "Prioritized, 2^20, sample 32,768",
    "Uniform, 2^20",
    "Uniform, 2^20, sample 32,768",
]


def results() -> Iterator[Result]:
    cases = {case.name: case for case in cycle.CASES}
    for name in CYCLES:
        yield from cycle.cycle(cases[name])
    yield from stateful.prioritized()
    yield from stateful.uniform()


if __name__ == "__main__":
    show(results())
