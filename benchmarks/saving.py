"""Saves and loads a state of 1 GB, beside NumPy on the same arrays. TMPDIR picks the disk."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from race import Result, alternate, show

import jaxreplay as jxr

BUFFER = jxr.prioritized(2**17)
EXAMPLE = {"frame": np.zeros((64, 64, 2), np.uint8), "reward": 0.0}
ON_CPU = os.environ | {"JAX_PLATFORMS": "cpu"}  # Where the state counts as the process's memory.


@jax.jit(donate_argnums=0)
def add(state: Any, key: jax.Array) -> Any:
    frames = jax.random.bits(key, (64, 64, 2), jnp.uint8)
    rewards = jax.random.uniform(key, 2048)
    frames = frames + jnp.arange(2048, dtype=jnp.uint8)[:, None, None, None]
    return BUFFER.add(state, {"frame": frames, "reward": rewards}, priority=rewards)


def filled() -> Any:
    state = BUFFER.init(EXAMPLE)
    for turn in range(BUFFER.capacity // 2048 + 1):
        state = jax.block_until_ready(add(state, jax.random.key(turn)))
    return state


def numpy_save(folder: Path, state: Any) -> None:
    for number, leaf in enumerate(jax.tree.leaves(state)):
        with open(folder / f"{number}.npy", "wb") as file:
            np.save(file, np.asarray(leaf))
            file.flush()
            os.fsync(file.fileno())


def peak(method: str, folder: Path) -> None:
    """Prints the whole process's peak in GB, with Python, JAX and the state itself."""
    if method == "save":
        jxr.save(folder / "ours", BUFFER, filled())
    else:
        jax.block_until_ready(jxr.load(folder / "ours", BUFFER, EXAMPLE))
    status = Path("/proc/self/status").read_text()
    print(int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9)


def results() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        size = BUFFER.nbytes(EXAMPLE) / 1e9
        for method in ("save", "load") if sys.platform == "linux" else ():
            used = float(
                subprocess.check_output([sys.executable, __file__, method, folder], env=ON_CPU)
            )
            yield Result(f"Peak memory of a {method}", "GB", used, "the state", size, 2.5)
        state = filled()
        saves = {
            "ours": lambda _: jxr.save(folder / "ours", BUFFER, state),
            "numpy": lambda _: numpy_save(folder, state),
        }
        loads = {
            "ours": lambda _: jxr.load(folder / "ours", BUFFER, EXAMPLE),
            "numpy": lambda _: [np.load(file) for file in folder.glob("*.npy")],
        }
        for case, jobs in {"Saving 1 GB": saves, "Loading 1 GB": loads}.items():
            our_cost, their_cost = alternate(jobs, lambda _: None, rounds=7).values()
            yield Result(case, "s", our_cost, "NumPy", their_cost, 2)


if __name__ == "__main__":
    if sys.argv[1:]:
        peak(sys.argv[1], Path(sys.argv[2]))
    else:
        show(results())
