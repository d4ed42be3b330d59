"""Writes columns of one row a step, in the format that a path's suffix names."""

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet

from jaxreplay import datasets


def write(path, logged):
    match path.suffix:
        case ".h5":
            with h5py.File(path, "w") as file:
                file.update(logged)
        case ".npz":
            np.savez_compressed(path, **logged)
        case ".parquet":
            listed = pa.table({name: list(column) for name, column in logged.items()})
            pyarrow.parquet.write_table(listed, path, row_group_size=25)
        case ".csv":
            header = ",".join(["obs_0", "obs_1", *list(logged)[1:]])
            np.savetxt(path, np.column_stack(list(logged.values())), delimiter=",", header=header)
        case ".minari":
            datasets.Episodes.from_arrays(**logged).save(path)
    return path
