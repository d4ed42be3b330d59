"""Rows come out of a tiled array as they went in, by a CPU's, a GPU's and a TPU's code alike."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import as_if_on
from helpers import bits

import jaxreplay as jxr
from jaxreplay._backend.tiling import Tiling, _row_elements

pytestmark = pytest.mark.usefixtures("quick_compile")

ROWS = 1280
# Single elements, rows that share lines, rows that straddle several, whole lines, and whole tiles.
KINDS = {
    "scalar": ((), np.int32),
    "pair": ((2,), np.float32),
    "three": ((3,), np.uint8),
    "sixteen": ((16,), np.float32),
    "odd": ((41,), np.float32),
    "half": ((3, 6), np.float16),
    "flags": ((10, 10), bool),
    "tokens": ((201,), np.int32),
    "complex": ((5,), np.complex64),
    "lines": ((376,), np.float32),
    "tiles": ((44, 45), np.uint8),
}


def noise(rng, dtype, *shape):
    if dtype is bool:
        return rng.random(shape) < 0.5
    return rng.integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
@pytest.mark.parametrize("kind", KINDS)
def test_reads_and_writes_agree_with_numpy_in_every_bit(kind, platform):
    (shape, dtype), rng = KINDS[kind], np.random.default_rng(0)
    tiling = Tiling.of(ROWS, shape, complex=dtype is np.complex64)
    plain = noise(rng, dtype, ROWS, *shape)
    # Neighbours, both ends, and rows to drop.
    batches = [[7, 5, 6, 900, 0, ROWS - 1, -1, ROWS, ROWS, 8], [ROWS - 1], [3], [ROWS]]
    news = [noise(rng, dtype, len(index), *shape) for index in batches]

    def run(plain, batches, news):
        array = tiling.tile(plain)
        for index, new in zip(batches, news, strict=True):
            array = tiling.scatter_drop(array, index, new, unique=True)
        every = jnp.arange(ROWS).reshape(-1, 4)
        return array, tiling.gather_clip(array, every), tiling.gather_clip(array, batches[2])

    with as_if_on(platform):
        array, every, one = jax.jit(run)(plain, list(map(np.int32, batches)), news)
    for index, new in zip(map(np.array, batches), news, strict=True):
        real = (index >= 0) & (index < ROWS)
        plain[index[real]] = new[real]
    assert array.shape[1] == 128
    assert bits(tiling.untile(np.asarray(array))) == bits(plain)
    assert bits((every, one)) == bits((plain.reshape(-1, 4, *shape), plain[3:4]))


def test_every_shape_of_many_rows_is_tiled_and_none_grows_by_more_than_a_tenth():
    rng = np.random.default_rng(0)
    sizes = (2 ** rng.uniform(0, [24, 18], (3000, 2))).astype(int).tolist()
    for rows, width in [*sizes, (1280, 1), (1281, 127), (10_241, 41)]:
        tiling = Tiling.of(rows, (width,))
        assert rows * width <= np.prod(tiling.array_shape) <= 1.1 * rows * width
        assert tiling.stride or rows < 1280
        assert tiling.lines % 8 == 0 or rows < 10_240


def test_positions_are_right_past_2_to_the_31_elements():
    index = np.array([2**30, 2**30 - 1, 987_654_321])
    line, column = map(np.int64, _row_elements(jnp.int32(index), 41))
    np.testing.assert_array_equal(line * 128 + column, index[:, None] * 41 + np.arange(41))


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_gradients_flow_through_tiled_rows(platform):
    buffer = jxr.fifo(127)

    def loss(rows):
        state = buffer.add(buffer.init(rows[0]), rows)
        return (buffer.sample(state, None, 2).data ** 2).sum()

    rows = np.arange(27, dtype=np.float32).reshape(3, 9)
    with as_if_on(platform):
        gradient = jax.jit(jax.grad(loss))(rows)
    np.testing.assert_array_equal(gradient, 2 * rows * np.array([[1], [1], [0]]))
