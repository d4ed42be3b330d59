"""Races the C++ kernels against the JAX code that a CPU runs without them."""

from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
from cycle import LARGE_PRIORITIZED, LARGE_UNIFORM, Case, contender, ours
from race import Result, alternate, compiled_loop, job_of, show

from jaxreplay._backend import library


def job(case: Case, *, native: bool) -> Callable[[Any], Any]:
    step, carry = contender(case, ours(case))
    with mock.patch.object(library, "why_unusable", return_value=None if native else "of a race"):
        loop = compiled_loop(step).lower(carry, case.inputs(0)).compile()
    return job_of(loop, carry)


def results() -> Iterator[Result]:
    if jax.default_backend() != "cpu" or library.why_unusable():
        return
    for case in (LARGE_PRIORITIZED, LARGE_UNIFORM):
        jobs = {"kernels": job(case, native=True), "JAX": job(case, native=False)}
        times = alternate(jobs, case.inputs, rounds=21)
        our_cost, their_cost = (seconds / case.steps * 1e6 for seconds in times.values())
        yield Result(case.name, "µs", our_cost, "our JAX code", their_cost, 1)


if __name__ == "__main__":
    show(results())
