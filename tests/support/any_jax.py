"""What the tests need of JAX, and some of the versions that we support spell otherwise or lack."""

import contextlib
import os
import zlib

import jax
import jax.numpy as jnp
import pytest
from jax._src import config, monitoring

VERSION = jax.__version_info__
FOUR_BITS = [jnp.int4, jnp.float4_e2m1fn] if VERSION >= (0, 7, 2) else []


def since(*version):
    """Marks a test of a feature that JAX itself gained in this version."""
    reason = f"needs JAX {'.'.join(map(str, version))}"
    return pytest.mark.skipif(version > VERSION, reason=reason)


def use_cpu_devices(count):
    """Call it before JAX runs anything. Child processes are not affected."""
    if hasattr(jax.config, "jax_num_cpu_devices"):
        jax.config.update("jax_num_cpu_devices", count)
        return
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"{flags} --xla_force_host_platform_device_count={count}"
    jax.devices()
    os.environ["XLA_FLAGS"] = flags


if hasattr(jax, "make_user_context"):
    make_user_context = jax.make_user_context
else:

    def make_user_context(default):
        """Returns blocks whose traces JAX keeps apart, by a setting that only a TPU reads."""
        setting = config.jax_xla_profile_version
        return lambda value: setting(zlib.crc32(f"{setting.value} {value}".encode()) >> 2)


@contextlib.contextmanager
def listening_for_durations(listen):
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        monitoring._event_duration_secs_listeners.remove(listen)


def types(tree):
    """The shape, dtype and weakness of each leaf."""
    return [(leaf.shape, leaf.dtype, leaf.weak_type) for leaf in jax.tree.leaves(tree)]
