"""What a model says can be drawn, as NumPy arrays against which every row of a batch is checked."""

from typing import Any, NamedTuple

import jax
import numpy as np

BLOCK = 2**15  # Rows checked at once, so that they stay in the CPU's cache.
TOLERANCE = 1e-5  # Relative, on a reported probability.


class Row(NamedTuple):
    """The fields of a drawn row that must equal the model's exactly."""

    data: Any
    ids: tuple  # the leaves of the id that the item got when it was added
    priority: float
    version: int


class Table:
    """Every row that a draw may give, and the probability that it must report.

    Args:
        key: Gives each row of a batch's data a small whole number, which no other row here has.
        frequency: How often each row must come, where that is not its `probability`.
    """

    def __init__(self, rows, probability, key, frequency=None):
        self.rows = jax.tree.map(lambda *column: narrow(column), *rows, is_leaf=is_window)
        self.probability, self.key = np.float32(probability), key
        self.frequency = np.float64(probability if frequency is None else frequency)
        keys = key(self.rows.data)
        assert len(set(keys.tolist())) == len(rows)
        self.places = np.zeros(keys.max() + 1, np.intp)
        self.places[keys] = range(len(rows))

    def check(self, batch):
        """Checks all rows, and returns each one's place in the table."""
        batch = jax.device_get(batch)
        assert batch.valid.all(), "a row is invalid"
        drawn = Row(batch.data, tuple(jax.tree.leaves(batch.ids)), batch.priority, batch.version)
        named, structure = jax.tree_util.tree_flatten_with_path(drawn)
        assert structure == jax.tree.structure(self.rows)
        columns = jax.tree.leaves(self.rows)
        # An unknown key gets some other row's place, and so fails on its data.
        places = self.places.take(self.key(batch.data), mode="clip")
        for start in range(0, len(places), BLOCK):
            block = slice(start, start + BLOCK)
            at = places[block]
            for (path, field), column in zip(named, columns, strict=True):
                same = np.array_equal(field[block], column.take(at, axis=0, mode="clip"))
                assert same, f"a row's {jax.tree_util.keystr(path)[1:]} is not the model's"
            ratio = batch.probability[block] / self.probability.take(at, mode="clip")
            assert np.abs(ratio - 1).max() <= TOLERANCE, "a row's probability is not the model's"
        return places


def is_window(node):
    return isinstance(node, list)


def narrow(values):
    """An array with the dtype that JAX would give it."""
    array = np.asarray(values)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
