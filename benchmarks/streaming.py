"""Measures the time and memory of streaming a data set into a `DiskStorage`, at two sizes.

TMPDIR picks the disk, which needs 5 GB. Linux only.
"""

import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import pyarrow
import pyarrow.csv
import pyarrow.parquet
from race import machine

import jaxreplay as jxr
from jaxreplay import datasets

LENGTH = 500
# Each format's rows at the smaller size, and the numbers in an observation.
SIZES = {
    "hdf5": (100_000, 256),
    "npz": (100_000, 256),
    "parquet": (100_000, 256),
    "minari": (100_000, 256),
    "csv": (100_000, 16),
}


def write(path: Path, rows: int, width: int) -> None:
    rng = np.random.default_rng(0)
    obs = rng.random((rows, width), np.float32)
    rest = {"action": rng.integers(4, size=rows), "reward": rng.random(rows, np.float32)}
    rest["terminated"] = np.arange(rows) % LENGTH == LENGTH - 1
    match path.suffix:
        case ".hdf5":
            with h5py.File(path, "w") as file:
                file.update(rest, obs=obs)
        case ".npz":
            np.savez(path, obs=obs, **rest)
        case ".parquet":
            lists = pyarrow.FixedSizeListArray.from_arrays(obs.ravel(), width)
            pyarrow.parquet.write_table(pyarrow.table(rest | {"obs": lists}), path)
        case ".minari":
            datasets.Episodes.from_arrays(obs=obs, **rest).save(path)
        case ".csv":
            spread = {f"obs_{i}": column for i, column in enumerate(obs.T)}
            pyarrow.csv.write_csv(pyarrow.table(rest | spread), path)


def stream(path: Path, rows: int) -> tuple[float, float]:
    """Returns the processor seconds, with compilation, and the process's peak megabytes."""
    start = time.process_time()
    source = datasets.Stream(path)
    buffer = jxr.TrajectoryBuffer(rows + rows // LENGTH)
    replay = jxr.Stateful(buffer, source.example, storage=jxr.DiskStorage(path.parent / "rows"))
    assert len(source.fill(replay)) == rows
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return time.process_time() - start, int(peak) / 1e3


def main() -> None:
    print(machine())
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        for kind, (rows, width) in SIZES.items():
            for count in (rows, 10 * rows):
                with tempfile.TemporaryDirectory() as folder:
                    path = Path(folder, f"log.{kind}")
                    fresh.apply(write, (path, count, width))
                    size = sum(file.stat().st_size for file in Path(folder).rglob("*")) / 1e6
                    seconds, peak = fresh.apply(stream, (path, count))
                print(f"{kind:8} {count:9,} rows {size:6,.0f} MB: {seconds:5.1f} s, {peak:,.0f} MB")


if __name__ == "__main__":
    main()
