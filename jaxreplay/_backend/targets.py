"""Devices that stand for a TPU or a GPU that is not there. They compile, and cannot run."""

import functools
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax.experimental import topologies

TARGETS = ("tpu-v5e", "h100")

# Without these, libtpu asks a cloud's metadata service where it is, and locks other processes out.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}

# NVIDIA's published figures for the H100 SXM, as XLA's GpuTargetConfigProto.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""


@functools.cache
def devices(target: str, tpu_grid: str = "2x2") -> list[Any]:
    """Returns one H100, or the chips of a TPU slice."""
    jax.devices()  # Finds the plugins, and starts any real device with its own settings.
    if target == "tpu-v5e":
        _require("libtpu", target, extra="accelerators")
        with _environment(_OFFLINE):
            return topologies.get_topology_desc(f"v5e:{tpu_grid}", "tpu").devices

    def h100() -> list[Any]:
        options = {"target_config": _H100, "topology": "1x1x1"}
        return topologies.get_topology_desc("h100", "cuda", **options).devices

    try:
        return h100()
    except NotImplementedError:  # JAX drops a plugin that lacks libraries which only running needs.
        _require("jax_cuda12_plugin", target, extra="h100")
    with _environment({"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}):
        importlib.import_module("jax_plugins.xla_cuda12").initialize()
    return h100()


def _require(module: str, target: str, *, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ImportError(f'target="{target}" needs its compiler: pip install ".[{extra}]"')


@contextmanager
def _environment(defaults: dict[str, str]) -> Iterator[None]:
    missing = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(missing)
    try:
        yield
    finally:
        for name in missing:
            del os.environ[name]
