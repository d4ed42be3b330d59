"""Rounding cuts no episode, and an unflagged reset does: in buffers and in logs alike."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY

import jaxreplay as jxr
from jaxreplay import datasets
from jaxreplay._base.matching import observations_match

pytestmark = pytest.mark.usefixtures("quick_compile")

EPSILON = 2.0**-23
# A dtype, a next observation, the observation that follows, and whether they match.
PAIRS = [
    ("float32", [0, 0.5], [8 * EPSILON, 0.5], True),
    ("float32", [0, 0.5], [9 * EPSILON, 0.5], False),
    ("float32", [1024, 0], [1024, 8192 * EPSILON], True),
    ("float32", [1024, 0], [1024, 8200 * EPSILON], False),
    ("float32", [np.inf, np.nan], [np.inf, np.nan], True),
    ("float32", [np.inf, 0], [np.inf, 1e-3], False),
    ("float32", [np.inf, 0], [0, 0], False),
    ("float32", [0, 0], [np.inf, 0], False),
    ("float32", [np.nan, 0], [0, 0], False),
    ("float32", [3e38, 0], [-3e38, 0], False),
    ("bfloat16", [1, 0], [1 + 2**-6, 0], True),
    ("bfloat16", [0, 0], [0.02, 0], False),
    ("float16", [0, 0], [2**-9, 0], True),
    ("float16", [0, 0], [0.003, 0], False),
    ("complex64", [1j, 0], [1j + EPSILON, 0], True),
    ("complex64", [1j, 0], [-1j, 0], False),
    ("int32", [2**30, 0], [2**30 + 1, 0], False),
    ("bool", [True, False], [True, False], True),
]


@pytest.mark.parametrize("xp", [np, jnp], ids=["numpy", "jax"])
def test_floats_match_within_the_stated_tolerance_and_integers_exactly(xp):
    for dtype, first, second, expected in PAIRS:
        rows = (xp.asarray(np.array([values], dtype)) for values in (first, second))
        with np.errstate(over="ignore"):
            assert observations_match(*rows, xp).tolist() == [expected], (dtype, first, second)


def test_a_large_field_widens_no_other_fields_tolerance():
    first = {"far": np.float32([[1e7]]), "near": np.float32([[0]]), "none": np.zeros((1, 0))}
    assert observations_match(first, first, np)
    assert not observations_match(first, first | {"near": np.float32([[0.01]])}, np)


@pytest.mark.optimized
def test_an_observation_that_xla_rounds_in_two_ways_cuts_nothing():
    buffer = jxr.TrajectoryBuffer(256, view=jxr.NStep(3, gamma=1))
    target = jnp.array([0.9, -0.2, 0.35])

    def step(carry, push):
        state, position = carry
        moved = 0.97 * (position + 0.1 * push)
        new = jxr.Step(position - target, 0, 1.0, moved - target, False, False)
        return (buffer.add(state, new), moved), None

    start = buffer.init(jxr.Step(target, 0, 0.0, target, False, False)), jnp.ones(3)
    (state, _), _ = jax.lax.scan(step, start, jax.random.normal(KEY, (100, 3)))
    assert buffer.stats(state).cuts == 0
    assert buffer.contents(state).trim().data.reward.tolist() == [3] * 98


def test_buffers_and_logs_cut_at_the_same_steps_and_keep_the_same_observations(tmp_path):
    next_obs = np.float32([1, 2, 3, 4, 5])
    obs = np.float32([0, 1 + EPSILON, 2, 3.001, 4 - 4 * EPSILON])
    no = np.zeros(5, bool)
    steps = jxr.Step(obs, np.arange(5), np.ones(5, np.float32), next_obs, no, no)
    example = jax.tree.map(lambda column: column[0], steps)
    stream, items = jxr.TrajectoryBuffer(16), jxr.fifo(16)
    at_once = stream.add(stream.init(example), jax.tree.map(lambda x: x[:, None], steps))
    in_turn = stream.init(example)
    for t in range(5):
        in_turn = stream.add(in_turn, jax.tree.map(lambda column, t=t: column[t], steps))
    np.savez(tmp_path / "log.npz", **steps._asdict() | {"extras": obs})
    logs = [
        datasets.Episodes.from_buffer(stream, at_once),
        datasets.Episodes.from_buffer(stream, in_turn),
        datasets.Episodes.from_buffer(items, items.add(items.init(example), steps)),
        datasets.Episodes.from_arrays(**steps._asdict()),
        datasets.load(tmp_path / "log.npz"),
    ]
    logs[-1].save(tmp_path / "saved-v0")
    for log in [*logs, datasets.load(tmp_path / "saved-v0")]:
        assert log.returns.tolist() == [3, 2]
        assert log.steps.obs.tolist() == np.float32([0, 1, 2, 3.001, 4]).tolist()
    assert obs[1] == np.float32(1 + EPSILON)
