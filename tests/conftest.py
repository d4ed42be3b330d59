import contextlib
import errno
import gc
import os
from pathlib import Path

import jax
import pytest
from any_jax import use_cpu_devices
from quick import quick

ROOT = Path(__file__).resolve().parents[1]

jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(100_000)  # Tracing makes many objects that live long.

# In the environment, so that child processes have them too.
os.environ["PYTHONPATH"] = os.pathsep.join(
    [str(ROOT / "tests" / "support"), *filter(None, [os.environ.get("PYTHONPATH")])]
)
for name, value in {
    "jax_compilation_cache_dir": str(ROOT / ".cache" / "jax"),
    "jax_persistent_cache_min_compile_time_secs": 0.05,
}.items():
    jax.config.update(name, type(value)(os.environ.setdefault(name.upper(), str(value))))
use_cpu_devices(4)


@pytest.fixture(autouse=True, scope="module")
def _forget_programs():
    """JAX keeps every program that it compiles, which over the suite is many gigabytes a worker."""
    yield
    jax.clear_caches()
    gc.collect()


@pytest.fixture
def quick_compile(request):
    with contextlib.nullcontext() if request.node.get_closest_marker("optimized") else quick():
        yield


@pytest.fixture
def without_gc():
    """Python would drop the exception of a signal that came during a garbage collection."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(params=["usual", "missing", "EINVAL", "EOPNOTSUPP"])
def any_fallocate(request, monkeypatch):
    """`posix_fallocate` as on Linux, as on macOS, and as on file systems that refuse it."""

    def refuse(*_):
        raise OSError(getattr(errno, request.param), "Not on this file system")

    if request.param == "missing":
        monkeypatch.delattr(os, "posix_fallocate", raising=False)
    elif request.param != "usual":
        monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)


@pytest.fixture
def public_data():
    """Public data sets, which are no part of the project."""
    folder = Path(os.environ.get("JAXREPLAY_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("JAXREPLAY_DATA names no folder of public data sets")
    return folder
