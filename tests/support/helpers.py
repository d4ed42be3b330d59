import contextlib
from concurrent.futures import wait

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from any_jax import listening_for_durations
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test
from scipy import stats

KEY = jax.random.key(0)

# A correct sampler fails one such test in a million, and the sample sizes are large enough that
# errors of a few percent fail it outright.
SIGNIFICANCE = 1e-6


def slow_but(cases, *quick):
    """Parameters, of which `make test` runs those named and `make test-slow` the others."""
    assert set(quick) <= set(cases)
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


def filled(buffer, items, **options):
    """A state of scalar items."""
    return buffer.add(buffer.init(0), jnp.asarray(items, jnp.int32), **options)


def held(buffer, state, **where):
    return buffer.contents(state, **where).trim().data.tolist()


def bits(tree):
    """What two pytrees share if they are the same bit for bit."""
    return [(x.dtype, x.shape, x.tobytes()) for x in map(np.asarray, jax.tree.leaves(tree))]


def counts(stats):
    """The counts that are not 0."""
    return {name: int(count) for name, count in vars(stats).items() if count}


def keys(n):
    return jax.random.split(KEY, n)


def still_waiting(call):
    """Whether a call outlasts a pause. Compile it first, or any call would."""
    return bool(wait([call], timeout=0.3).not_done)


def chi_squared(seen, weights):
    """The statistic of counts against weights, and its degrees of freedom. Rare ones are pooled."""
    assert seen[weights == 0].sum() == 0, "a category of weight 0 was drawn"
    expected = weights / weights.sum() * seen.sum()
    order = np.argsort(expected)
    seen, expected = seen[order], expected[order]
    pooled = max(np.sum(expected < 20), np.searchsorted(np.cumsum(expected), 20) + 1)
    seen = np.r_[seen[:pooled].sum(), seen[pooled:]]
    expected = np.r_[expected[:pooled].sum(), expected[pooled:]]
    return np.sum((seen - expected) ** 2 / expected), len(seen) - 1


def assert_distributed(drawn, weights):
    """Chi-squared test of category numbers against weights."""
    weights = np.asarray(weights, np.float64).ravel()
    seen = np.bincount(np.ravel(drawn), minlength=len(weights))
    assert stats.chi2.sf(*chi_squared(seen, weights)) > SIGNIFICANCE


def check_machine(make):
    """Runs a Hypothesis state machine, on the same sequences every time."""
    run_state_machine_as_test(
        make,
        settings=settings(
            max_examples=15,
            stateful_step_count=40,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate, Phase.shrink],
            suppress_health_check=list(HealthCheck),
        ),
    )


@contextlib.contextmanager
def compilations():
    """Collects one entry for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    with listening_for_durations(listen):
        yield seen
