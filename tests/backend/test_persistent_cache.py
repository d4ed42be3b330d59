"""A program from JAX's persistent cache gives what a newly compiled one does."""

import os
import subprocess
import sys

import pytest

# Each of these methods has a loop of unknown length.
PROGRAM = """
import jax, numpy as np, jaxreplay as jxr
wheel, groups = jxr.roulette(8, unique=True), jxr.Grouped(jxr.fifo(8), 2, max_open=2)
state = wheel.add(wheel.add(wheel.init(0), np.arange(4), priority=1.0), [3, 4, 4], priority=1.0)
print(sorted(wheel.pop(state, jax.random.key(0), 8)[1].trim().data.tolist()))
state = groups.add(groups.init(0), np.arange(6), group=np.array([5, 6, 5, 6, 7, 7]))
print(groups.contents(state).trim().data.tolist())
"""


@pytest.mark.slow
def test_loops_of_unknown_length_run_in_a_program_from_the_cache(tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    cache["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    for _ in range(2):
        printed = subprocess.check_output([sys.executable, "-c", PROGRAM], env=os.environ | cache)
        assert printed.decode().splitlines() == ["[0, 1, 2, 3, 4]", "[[0, 2], [1, 3], [4, 5]]"]
    assert os.listdir(tmp_path)
