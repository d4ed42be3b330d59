"""`statistics()` gives NumPy's figures, in memory and from a stream, and `example` one step."""

import tracemalloc

import h5py
import jax
import numpy as np
import pytest
from helpers import bits

from jaxreplay import datasets
from jaxreplay.datasets import _statistics
from jaxreplay.datasets._formats import table

pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(_statistics, "_BLOCK_VALUES", 700)
    monkeypatch.setattr(table, "_BLOCK_VALUES", 2**14)


def write(path, obs, action):
    """The first episode has one row, which gives no step."""
    rows = np.arange(len(action))
    with h5py.File(path, "w") as file:
        file.create_group("obs").update(obs)
        file.update(action=action, reward=rows, truncated=rows % 50 == 0)
    return path


@pytest.fixture
def path(tmp_path):
    rng = np.random.default_rng(0)
    rows = 1000
    obs = {
        "arm/pose": rng.normal(size=(rows, 2, 3)) * np.arange(1, 4),
        "far": np.float32(1e6 + rng.normal(size=rows)),
        "tick": 2**30 + rng.integers(0, 5, rows),
        "closed": rng.random((rows, 2)) < 0.3,
        "parked": np.stack([np.full(rows, 0.1), np.arange(rows)], axis=1),
        "camera": rng.integers(0, 256, (rows, 4, 4, 3), np.uint8),
    }
    return write(tmp_path / "log.h5", obs, rng.exponential(size=(rows, 2)))


both_classes = pytest.mark.parametrize("read", [datasets.load, datasets.Stream])


@both_classes
def test_each_element_has_numpys_figures_whatever_its_type_or_offset(path, read):
    steps = datasets.load(path).steps
    statistics = read(path).statistics()
    columns = {"obs": steps.obs | {"camera": None}, "action": steps.action}
    assert jax.tree.structure(statistics) == jax.tree.structure(columns)

    for found, column in zip(jax.tree.leaves(statistics), jax.tree.leaves(columns), strict=True):
        values = column.astype(np.float64)
        q01, q99 = np.quantile(values, [0.01, 0.99], axis=0)
        expected = {"mean": values.mean(0), "std": values.std(0), "q01": q01, "q99": q99}
        for name, figure in expected.items():
            assert getattr(found, name).shape == column.shape[1:]
            np.testing.assert_allclose(getattr(found, name), figure, rtol=1e-7, atol=2e-8)
        np.testing.assert_array_equal([found.min, found.max], [values.min(0), values.max(0)])


@both_classes
def test_a_tree_map_normalizes_and_a_constant_element_becomes_zero(path, read):
    statistics = read(path).statistics()["obs"]

    @jax.jit
    def normalize(obs):
        return jax.tree.map(lambda x, s: x if s is None else (x - s.mean) / s.std, obs, statistics)

    obs = datasets.load(path).steps.obs
    with jax.numpy_rank_promotion("allow"):  # This is JAX's default, which the suite changes.
        normalized = normalize(obs)
    assert bits(normalized["camera"]) == bits(obs["camera"])
    assert not normalized["parked"][:, 0].any()
    np.testing.assert_allclose(normalized["arm"]["pose"].mean(0), 0, atol=1e-5)
    np.testing.assert_allclose(normalized["closed"].std(0), 1, atol=1e-5)


def test_each_half_of_a_holdout_has_the_statistics_of_its_own_steps(path):
    halves = datasets.load(path).holdout(0.3)
    for half, stream in zip(halves, datasets.Stream(path).holdout(0.3), strict=True):
        np.testing.assert_allclose(
            stream.statistics()["action"].mean, half.steps.action.mean(0), 1e-5
        )
        assert bits(stream.example) == bits(half.example)


def test_a_long_stream_samples_its_quantiles_evenly_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(_statistics, "_SAMPLE_VALUES", 2**13)
    rows = 40_000
    rising = np.linspace(0, 1, rows, dtype=np.float32)
    wide = np.repeat(rising[:, None], 128, axis=1)
    stream = datasets.Stream(write(tmp_path / "log.h5", {"wide": wide}, rising))
    assert stream.example.action.shape == ()  # Its imports do not count.
    tracemalloc.start()
    try:
        action = stream.statistics()["action"]
        assert tracemalloc.get_traced_memory()[1] < wide.nbytes / 2
    finally:
        tracemalloc.stop()
    standard_error = np.sqrt(0.01 * 0.99 / 2**13)
    np.testing.assert_allclose([action.q01, action.q99], [0.01, 0.99], atol=4 * standard_error)
    assert (action.min, action.max) == (rising[1], rising[-2])


def test_an_example_is_a_copy_of_the_first_step():
    episodes = datasets.Episodes.from_arrays(obs=[[1, 2], [3, 4]], action=[5, 6], reward=[7, 8])
    example = episodes.example
    assert (example.obs.tolist(), example.action, example.reward) == ([1, 2], 5, 7)
    example.obs[:] = 0
    assert episodes.steps.obs.tolist() == [[1, 2]]
