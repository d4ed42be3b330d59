"""The kernels are used wherever they can be, and the JAX code wherever they cannot."""

import os
import shutil
import subprocess
import sys
from unittest import mock

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from any_jax import since
from devices import kernels_in, needs_kernels
from helpers import KEY, bits, keys
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreplay as jxr
from jaxreplay._backend import library, versions

pytestmark = pytest.mark.usefixtures("quick_compile")

BUFFER = jxr.prioritized(32, alpha=1, epsilon=0)
ITEMS = np.arange(16, dtype=np.float32).reshape(2, 4, 2)


def cycle(items, key):
    state = BUFFER.add(BUFFER.init(items[0]), items)
    batch = BUFFER.sample(state, key, 8)
    return BUFFER.update_priorities(state, batch.ids, batch.data[:, 0]), batch


def arrays_of_cycle(items, key):
    return jax.tree.leaves(cycle(items, key))


def two_devices():
    return Mesh(np.array(jax.devices()[:2]), ("data",))


@pytest.fixture(scope="module")
def expected():
    return bits(jax.jit(jax.vmap(cycle))(ITEMS, keys(2)))


def test_an_install_with_a_compiler_has_working_kernels():
    is_wanted = os.environ.get("JAXREPLAY_KERNELS") != "0" and versions.FFI_CAN_ALIAS
    if is_wanted and not shutil.which("c++"):
        pytest.skip("there is no compiler")
    assert (jxr.kernel_status() == "native CPU kernels") == is_wanted, jxr.kernel_status()
    assert bool(kernels_in(jax.jit(cycle).lower(ITEMS[0], KEY))) == is_wanted


@needs_kernels
def test_the_jax_code_is_not_traced_where_a_kernel_runs():
    tree = jxr.SegmentTree(33)
    with mock.patch("jaxreplay._index.weight_tree.choose_child", side_effect=AssertionError):
        jax.jit(tree.sample, static_argnums=2).lower(tree.init(), KEY, 3)


@needs_kernels
@pytest.mark.parametrize("how", ["pmap", "shard_map", "checked shard_map"])
def test_each_device_of_a_map_calls_the_kernels(how, expected):
    if how == "pmap":
        program = jax.pmap(cycle)
    else:
        specs = two_devices(), P("data"), P("data")
        program = jax.jit(versions.shard_map(jax.vmap(cycle), *specs, check=how != "shard_map"))
    assert "descend" in kernels_in(program.lower(ITEMS, keys(2)))
    assert bits(program(ITEMS, keys(2))) == expected


@pytest.mark.optimized
@pytest.mark.parametrize("how", ["pmap", "shard_map"])
def test_each_device_of_a_map_updates_its_state_in_place(how):
    buffer = jxr.prioritized(2**16)

    def step(state, key):
        state = buffer.add(state, jnp.ones((8, 2)))
        batch = buffer.sample(state, key, 8)
        return buffer.update_priorities(state, batch.ids, batch.data[:, 0])

    def on_shard(*stacked):
        state = step(*jax.tree.map(lambda leaf: leaf[0], stacked))
        return jax.tree.map(lambda leaf: leaf[None], state)

    def loop(states, keys):
        mapped = versions.shard_map(on_shard, two_devices(), P("data"), P("data"), check=False)
        return jax.lax.fori_loop(0, 3, lambda _, states: mapped(states, keys), states)

    states = jax.vmap(buffer.init)(ITEMS[:, 0])
    if how == "pmap":
        program = jax.pmap(step, donate_argnums=0)
    else:
        states = jax.device_put(states, NamedSharding(two_devices(), P("data")))
        program = jax.jit(loop, donate_argnums=0)
    memory = program.lower(states, keys(2)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < buffer.capacity  # The leanest array has 4 bytes a slot.


def test_sharded_inputs_stay_on_their_devices(expected):
    split = NamedSharding(two_devices(), P("data"))
    arguments = jax.device_put((ITEMS, keys(2)), split)
    program = jax.jit(jax.vmap(cycle)).lower(*arguments)
    assert not kernels_in(program)
    assert bits(program.compile()(*arguments)) == expected


def test_an_exported_program_needs_no_kernel(expected):
    words = jax.random.key_data(keys(2))
    exported = jax.export.export(jax.jit(jax.vmap(arrays_of_cycle)))(ITEMS, words)
    assert library.PREFIX + "gather" not in exported.mlir_module()
    assert bits(exported.call(ITEMS, words)) == expected


@since(0, 8)
def test_an_export_may_leave_the_number_of_buffers_open(expected):
    (buffers,) = jax.export.symbolic_shape("buffers")
    specs = [jax.ShapeDtypeStruct((buffers, *x), t) for x, t in (((4, 2), "f4"), ((2,), "u4"))]
    exported = jax.export.export(jax.jit(jax.vmap(arrays_of_cycle)))(*specs)
    assert bits(exported.call(ITEMS, jax.random.key_data(keys(2)))) == expected


def test_a_gradient_counts_how_often_each_item_was_drawn():
    def total(items):
        batch = cycle(items, KEY)[1]
        return batch.data.sum(), batch.ids.slot

    gradient, drawn = jax.jit(jax.grad(total, has_aux=True))(ITEMS[0])
    assert gradient.tolist() == [[times] * 2 for times in np.bincount(drawn, minlength=4)]


@pytest.mark.parametrize("how", ["linear_transpose", "custom_jvp"])
def test_a_transpose_counts_how_often_each_item_was_drawn(how):
    def draw(items):
        return BUFFER.sample(BUFFER.add(BUFFER.init(np.zeros(2)), items), KEY, 8)

    def rows(items):
        return draw(items).data

    if how == "linear_transpose":
        [transposed] = jax.linear_transpose(rows, ITEMS[0])(jnp.ones((8, 2)))
    else:
        linear = jax.custom_jvp(rows)
        linear.defjvp(lambda primals, tangents: (rows(*primals), rows(*tangents)))
        transposed = jax.grad(lambda items: linear(items).sum())(ITEMS[0])
    counts = np.bincount(draw(ITEMS[0]).ids.slot, minlength=4)
    assert transposed.tolist() == [[times] * 2 for times in counts]


def test_a_gradient_flows_through_the_tree_to_alpha():
    def total(alpha):
        buffer = jxr.prioritized(32, alpha=alpha, epsilon=0)
        return buffer.total_weight(buffer.add(buffer.init(0), jnp.arange(2), priority=[2.0, 3.0]))

    assert jax.grad(total)(1.0) == pytest.approx(2 * np.log(2) + 3 * np.log(3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "words"),
    [("0", "JAX code on the CPU, since JAXREPLAY_KERNELS=0"), ("off", "must be 0 or 1")],
)
def test_the_version_says_which_path_is_in_use(setting, words):
    command = [sys.executable, "-m", "jaxreplay_agents", "--version"]
    environment = os.environ | {"JAXREPLAY_KERNELS": setting}
    ran = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert words in ran.stdout + ran.stderr
    assert len((ran.stdout + ran.stderr).splitlines()) == 1
    assert (ran.returncode == 0) == (setting == "0")


@needs_kernels
def test_a_library_from_other_sources_is_not_loaded(tmp_path):
    package = shutil.copytree(os.path.dirname(library.__file__), tmp_path / "_backend")
    with mock.patch.object(library, "__file__", str(package / "library.py")):
        assert library.why_unusable.__wrapped__() is None
        (package / "native" / "rows.cc").write_text("// Changed since the build.")
        assert "not built" in library.why_unusable.__wrapped__()


@needs_kernels
def test_a_library_that_does_not_load_is_passed_over(tmp_path):
    (file := tmp_path / "kernels.so").write_text("This is no library.")
    with mock.patch.object(library, "built_file", return_value=file):
        assert "a trial of the kernels failed" in library.why_unusable.__wrapped__()


@needs_kernels
@pytest.mark.parametrize("fault", ["raises", "does nothing"])
def test_a_library_that_loads_and_fails_when_called_is_passed_over(fault):
    real = versions.ffi.ffi_call

    def faulty(name, result, **options):
        return real(name, result) if fault == "raises" else lambda array, *_, **__: array

    with mock.patch.object(versions.ffi, "ffi_call", faulty):
        assert "a trial of the kernels failed" in library.why_unusable.__wrapped__()
