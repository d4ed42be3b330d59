"""Quicker compilation, for tests and their child processes that compile much and run little."""

import contextlib
from unittest import mock

import jax
from any_jax import make_user_context
from jax._src import compiler

# JAX keeps programs apart by this, so no other test gets one that was compiled here.
_QUICK = make_user_context(False)


@contextlib.contextmanager
def quick():
    """Skips LLVM's passes. On JAX 0.10 it also takes XLA's older and quicker code generator."""
    usual = compiler.get_compile_options

    def options(*args, **kwargs):
        result = usual(*args, **kwargs)
        result.env_option_overrides += [("xla_cpu_parallel_codegen_split_count", 1)]
        if jax.__version_info__[:2] == (0, 10):
            result.env_option_overrides += [("xla_cpu_use_fusion_emitters", False)]
        return result

    jax.config.update("jax_disable_most_optimizations", True)
    try:
        with _QUICK(True), mock.patch.object(compiler, "get_compile_options", options):
            yield
    finally:
        jax.config.update("jax_disable_most_optimizations", False)
