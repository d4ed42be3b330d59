"""Small logs with one row a step, written in any of the formats that have such rows."""

from pathlib import Path

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet

KINDS = ["npz", "h5", "parquet", "csv"]


def write(columns, name="log.npz"):
    """Writes columns in the format of the name's ending. Text stands for flags, as in `001 01`."""
    columns = {key: digits(column) for key, column in columns.items() if column is not None}
    match Path(name).suffix:
        case ".npz":
            np.savez(name, **columns)
        case ".h5":
            with h5py.File(name, "w") as file:
                for key, column in columns.items():
                    is_text = column.dtype.kind == "U"
                    file[key] = column.astype("S") if is_text else column
        case ".parquet":
            table = pyarrow.table({key: column.tolist() for key, column in columns.items()})
            pyarrow.parquet.write_table(table, name, row_group_size=7)
        case ".csv":
            rows = [columns, *zip(*columns.values(), strict=True)]
            Path(name).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return name


def digits(column):
    is_text = isinstance(column, str)
    return np.array([int(digit) for digit in column.replace(" ", "")] if is_text else column)


def numbered(**columns):
    """Returns a log whose observation is its row's number, and whose rewards are 1."""
    rows = len(digits(next(iter(columns.values()))))
    return {"obs": np.arange(rows), "action": [0] * rows, "reward": [1] * rows} | columns


def story(episodes):
    """Returns each step's observation, then ! if it is terminated and | if it is truncated."""
    steps = episodes.steps
    told = zip(steps.obs, steps.terminated, steps.truncated, strict=True)
    return " ".join(f"{obs:g}{'!' * int(ended)}{'|' * int(cut)}" for obs, ended, cut in told)
