"""Loads the library of C++ kernels that pip built, and proves that this JAX can call it."""

import ctypes
import functools
import hashlib
import os
import sys
from pathlib import Path

import jax
import numpy as np

from jaxreplay._backend import versions
from jaxreplay._common.threads import map_in_threads

# With a kernel's name, this is its symbol, and its name in compiled programs.
PREFIX = "jaxreplay_"
KERNELS = [
    "gather",
    "scatter",
    "descend",
    "set_leaves",
    "read_entries",
    "set_priorities",
    "append",
    "random_bits",
    "steps_left",
]


def kernel_status() -> str:
    """Returns a line that says whether buffers on a CPU use the native kernels, and if not, why.

    The results are the same either way, and the kernels are faster. It starts JAX's backends, so
    call it after any setting that must come before that.
    """
    reason = why_unusable()
    return "native CPU kernels" if reason is None else f"JAX code on the CPU, since {reason}"


@functools.cache
def why_unusable() -> str | None:
    """Returns why the kernels cannot be used, or None if they can. The first call loads them."""
    setting = os.environ.get("JAXREPLAY_KERNELS") or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"JAXREPLAY_KERNELS must be 0 or 1, but is {setting!r}.")
    if setting == "0":
        return "JAXREPLAY_KERNELS=0"
    if not versions.FFI_CAN_ALIAS:
        return f"a native call cannot update an array in place in JAX {versions.JAX_VERSION}"
    file = built_file()
    if file is None:
        return "the kernels are not built from these sources; install again, with a C++17 compiler"
    try:
        # A new thread is outside the caller's trace, mesh and other contexts.
        map_in_threads(_register_and_prove, [file])
    except (OSError, RuntimeError, ValueError) as error:
        return f"a trial of the kernels failed: {' '.join(str(error).split())}"
    return None


def built_file() -> Path | None:
    """Returns the library that was built from these very sources. `CMakeLists.txt` names it."""
    native = Path(__file__).with_name("native")
    sources = sorted([*native.glob("*.cc"), *native.glob("*.h")])
    digests = "".join(hashlib.sha256(file.read_bytes()).hexdigest() for file in sources)
    name = f"kernels-{hashlib.sha256(digests.encode()).hexdigest()[:12]}.so"
    # An editable install puts it among the installed packages, and not beside the sources.
    folders = [*(Path(root, "jaxreplay", "_backend", "native") for root in sys.path), native]
    files = (folder / name for folder in folders)
    return next(filter(Path.exists, files), None)


def _register_and_prove(file: Path) -> None:
    """Raises unless a real call writes one row in place. A library may load, and still fail."""
    # Before the CPU client has started, a refused registration would make it fail to start.
    cpu = jax.local_devices(backend="cpu")[0]
    library = ctypes.CDLL(str(file))
    for name in KERNELS:
        handler = versions.ffi.pycapsule(library[PREFIX + name])
        versions.ffi.register_ffi_target(PREFIX + name, handler, platform="cpu")

    arguments = [np.array(values, np.int32) for values in ([5, 6, 7], [1], [9])]
    scatter = versions.ffi.ffi_call(PREFIX + "scatter", arguments[0], input_output_aliases={0: 0})
    options = {"sizes": np.array([3, 4, 4], np.int64), "vmaps": np.array([], np.int64)}
    with jax.disable_jit(False):
        result = jax.jit(lambda *given: scatter(*given, **options))(*jax.device_put(arguments, cpu))
    if jax.device_get(result).tolist() != [5, 9, 7]:
        raise RuntimeError("it gave a wrong result")
