import gc
import os
from pathlib import Path

import jax
import pytest
from quick import quick

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(100_000)  # Tracing makes many objects that live long.


@pytest.fixture
def quick_compile():
    with quick():
        yield


@pytest.fixture
def public_data():
    """Public data sets, which are no part of the project."""
    beside = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not (folder := Path(os.environ.get("JAXREPLAY_DATA", beside))).is_dir():
        pytest.skip("JAXREPLAY_DATA names no folder of public data sets")
    return folder
