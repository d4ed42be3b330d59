"""Measures the time and memory of `robot.load` as the log grows, beside `yaml.CSafeLoader`."""

import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np
import yaml
from race import machine

from jaxreplay_agents import robot

RECORDS = 10_000
RANGES = 180
ROUNDS = 3


def load(path: Path) -> object:
    return robot.load(path, progress=False)


def parse(path: Path) -> object:
    return yaml.load(path.read_bytes(), yaml.CSafeLoader)


def write_log(path: Path, records: int) -> None:
    """Writes a log as `yaml.dump` would, of about 4 kB a record."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        for step in range(1, records + 1):
            angle = rng.uniform(-np.pi, np.pi)
            ending = rng.random()
            scan = np.float32(rng.uniform(0.3, 7.2, RANGES)).tolist()
            file.write(
                f"{step}:\n  action:\n  - {rng.random()}\n  - {rng.uniform(-1, 1)}\n"
                f"  collision: {str(ending < 0.01).lower()}\n  cos: {np.cos(angle)}\n"
                f"  distance: {rng.uniform(0, 8)}\n  goal: {str(ending > 0.99).lower()}\n"
                "  latest_scan:\n"
                + "".join(f"  - {value if value < 7 else '.inf'}\n" for value in scan)
                + f"  sin: {np.sin(angle)}\n"
            )


def seconds(read: Callable[[Path], object], path: Path) -> float:
    start = time.perf_counter()
    read(path)
    return time.perf_counter() - start


def peak_megabytes(path: Path) -> float:
    """Returns the most that Python and NumPy hold during a load. Tracing is too slow to time."""
    tracemalloc.start()
    load(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def main() -> None:
    print(f"{machine()}, PyYAML {yaml.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.yml"), Path(folder, "large.yml")
        write_log(small, RECORDS // 10)
        write_log(large, RECORDS)
        print(f"Logs of {small.stat().st_size / 1e6:.1f} and {large.stat().st_size / 1e6:.1f} MB")
        robot.to_command(np.zeros(2), low=(0, -1), high=(1, 1))  # Starts JAX's backend.
        rounds = [[seconds(load, path) for path in (small, large)] for _ in range(ROUNDS)]
        short, long = np.median(rounds, axis=0)
        parsed = seconds(parse, large)
        print(f"CSafeLoader {parsed:.1f} s, robot.load {long:.1f} s: {long / parsed:.2f} times")
        print(f"Time    {short:5.2f} s  and {long:5.2f} s:  {long / short:.1f} times")
        less, more = peak_megabytes(small), peak_megabytes(large)
        print(f"Memory  {less:5.1f} MB and {more:5.1f} MB: {more / less:.1f} times")


if __name__ == "__main__":
    main()
