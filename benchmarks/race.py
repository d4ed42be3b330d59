"""Times contenders against each other in one process, and holds the results."""

import importlib.util
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax


class Contender(NamedTuple):
    """One side of a comparison: the body of a `lax.scan`, and its first carry."""

    step: Callable[[Any, Any], Any]  # (carry, one step's inputs) -> carry
    carry: Any


class Result(NamedTuple):
    """Two amounts from one run, of which less is better, and the target for their ratio."""

    case: str
    unit: str
    ours: float
    peer: str
    theirs: float
    limit: float | None
    floor: float | None = None  # The bare scatter and gather of the same bytes.

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    @property
    def shown_ratio(self) -> str:
        return f"{self.ratio:.2f}" if self.ratio >= 0.02 else f"{self.ratio:.2g}"

    @property
    def missed(self) -> bool:
        return self.limit is not None and self.ratio > self.limit

    def __str__(self) -> str:
        floor = f", floor {self.floor:.3g}" if self.floor else ""
        miss = f", above {self.limit:.2f}" if self.missed else ""
        return (
            f"{self.case}: {self.ours:.4g} {self.unit}, {self.peer} {self.theirs:.4g}{floor}. "
            f"Ratio {self.shown_ratio}{miss}"
        )


def alternate(
    jobs: dict[str, Callable[[Any], Any]], inputs: Callable[[int], Any], rounds: int
) -> dict[str, float]:
    """Returns each job's median time in seconds.

    The jobs take turns on the same fresh inputs, in an order that reverses each round. One more
    round comes first, to warm up.
    """
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for turn in range(rounds + 1):
        given = jax.block_until_ready(inputs(turn))
        order = list(jobs)
        if turn % 2 == 0:
            order.reverse()
        for name in order:
            start = time.perf_counter()
            result = jax.block_until_ready(jobs[name](given))
            times[name].append(time.perf_counter() - start)
            del result
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def compiled_loop(step: Callable[[Any, Any], Any]) -> Any:
    """Returns a jitted function that scans `step` over its inputs, with the carry donated."""

    def loop(carry: Any, xs: Any) -> Any:
        return jax.lax.scan(lambda carry, x: (step(carry, x), None), carry, xs)[0]

    return jax.jit(loop, donate_argnums=0)


def job_of(loop: Callable[[Any, Any], Any], carry: Any) -> Callable[[Any], Any]:
    """Returns a job that runs the loop on its inputs, and keeps the carry for its next turn."""

    def run(xs: Any) -> Any:
        nonlocal carry
        carry = loop(carry, xs)
        return carry

    return run


def race(
    contenders: dict[str, Contender], inputs: Callable[[int], Any], rounds: int = 21
) -> dict[str, float]:
    """Returns each contender's median microseconds a step, in a compiled loop over the inputs."""
    steps = len(jax.tree.leaves(inputs(0))[0])
    jobs = {name: job_of(compiled_loop(each.step), each.carry) for name, each in contenders.items()}
    times = alternate(jobs, inputs, rounds)
    return {name: seconds / steps * 1e6 for name, seconds in times.items()}


def is_installed(peer: str) -> bool:
    return importlib.util.find_spec(peer) is not None


def machine() -> str:
    return (
        f"JAX {jax.__version__}, Python {platform.python_version()}, "
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    )


def show(results: Iterable[Result]) -> None:
    print(machine(), flush=True)
    for result in results:
        print(result, flush=True)
