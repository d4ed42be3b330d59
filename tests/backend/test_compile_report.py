"""`compile_report` reads any compiler's program, or says that it cannot.

The tests of real targets need the `accelerators` extra, so `make accelerators` runs them.
"""

import os
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from any_jax import since
from devices import HAS_TPU, TARGETS, gpu, tpu
from helpers import KEY

import jaxreplay as jxr
from jaxreplay._backend.copies import find_copies
from jaxreplay._backend.hlo import Program
from jaxreplay.testing import assert_in_place, compile_report

BUFFER = jxr.prioritized(100_000)
STATE = jax.eval_shape(BUFFER.init, jnp.zeros(111))


def step(state, key):
    state = BUFFER.add(state, jnp.ones((8, 111)))
    batch = BUFFER.sample(state, key, 32)
    return BUFFER.update_priorities(state, batch.ids, batch.data.sum(axis=1))


@pytest.mark.parametrize("target", TARGETS)
def test_a_step_in_place_holds_its_state_and_little_more(target):
    report, nbytes = compile_report(step, STATE, KEY, target=target), BUFFER.nbytes(jnp.zeros(111))
    assert report.copies == {}
    assert nbytes <= report.held_bytes < 1.01 * nbytes
    assert report.temporary_bytes < 0.1 * nbytes


@pytest.mark.parametrize("target", TARGETS)
def test_keeping_the_old_state_is_reported_with_its_memory_and_its_tree(target):
    report = compile_report(lambda state: (step(state, KEY), state), STATE, target=target)
    assert set(report.copies) == {
        "state.index.table.entries",
        "state.store.arrays[0]",
        'state.index.table.trees["Prioritized"].lower[0]',
    }
    assert report.held_bytes > 1.9 * BUFFER.nbytes(jnp.zeros(111))


@pytest.mark.parametrize("target", TARGETS)
def test_a_copy_of_the_tree_alone_is_caught(target):
    def distinct(state):
        return state, BUFFER.sample(state, KEY, 32, replace=False)

    with pytest.raises(AssertionError, match=r'store:\nstate.index.table.trees\["Prioritized"\]'):
        assert_in_place(distinct, STATE, target=target)


@tpu
@gpu
def test_a_tpus_change_of_layout_is_caught_and_a_store_too_large_is_refused():
    def write(array, index):
        return array.at[index].set(1.0)

    array, index = jax.ShapeDtypeStruct((2**20, 111), jnp.float32), jnp.arange(8)
    assert_in_place(write, array, index, target="h100")
    with pytest.raises(AssertionError, match="state is copied by copy"):
        assert_in_place(write, array, index, target="tpu-v5e")
    huge = jxr.uniform(50_000_000)
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        compile_report(huge.add, jax.eval_shape(huge.init, jnp.zeros(111)), jnp.ones((8, 111)))


@tpu
@gpu
def test_the_compilers_load_in_a_process_that_has_used_jax_and_leave_its_settings_alone():
    code = """if True:
        import os, jax.numpy as jnp, jaxreplay as jxr
        state, before = jnp.zeros(8) + 1, dict(os.environ)
        for target in "tpu-v5e", "h100":
            assert jxr.testing.compile_report(lambda x: x, state, target=target).held_bytes >= 32
        assert os.environ == before and state.sum() == 8
    """
    plain = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    subprocess.run([sys.executable, "-c", code], env=plain, check=True)


def test_libtpu_is_told_to_ask_no_server_before_it_loads():
    def topology(*_):
        raise LookupError(os.environ["TPU_SKIP_MDS_QUERY"], os.environ["TPU_WORKER_HOSTNAMES"])

    with (
        mock.patch.dict(os.environ, clear=True),
        mock.patch("importlib.util.find_spec"),
        mock.patch("jax.experimental.topologies.get_topology_desc", topology),
        pytest.raises(LookupError, match="'1', 'localhost'"),
    ):
        jxr._backend.targets.devices.__wrapped__("tpu-v5e")


@pytest.mark.skipif(bool(HAS_TPU), reason="needs a machine without the accelerators extra")
@since(0, 10, 2)
def test_a_missing_compiler_is_named():
    with pytest.raises(ImportError, match='"tpu-v5e" needs its compiler: pip install'):
        compile_report(step, STATE, KEY)


def test_a_target_names_the_jax_that_it_needs(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.9.2")
    with pytest.raises(ImportError, match=r"needs jax 0.10.2 or later, but 0.9.2 is installed.$"):
        compile_report(step, STATE, KEY)


def test_a_wrong_target_is_refused_with_the_right_ones():
    with pytest.raises(ValueError, match="must be 'tpu-v5e' or 'h100', but is 'tpu'"):
        compile_report(step, STATE, KEY, target="tpu")


@since(0, 10, 2)
def test_a_state_on_several_devices_is_refused_for_one_chip():
    sharded = jxr.Sharded(jxr.uniform(8), jax.make_mesh((2,), ("data",)), "data")
    with pytest.raises(ValueError, match="one chip, but an argument lies on 2 devices"):
        compile_report(lambda state: state, sharded.init(0))


MAIN, FAST = "f32[64,128]{1,0:T(8,128)}", "f32[64,128]{1,0:T(8,128)S(1)}"


def copied_to(shape):
    return f"""ENTRY %main (a: f32[64,128]) -> f32[64,128] {{
  %a = {MAIN} parameter(0)
  %start = ({shape}, {MAIN}, u32[]{{:S(2)}}) copy-start(%a)
  ROOT %done = {shape} copy-done(%start)
}}"""


def test_a_tpus_prefetch_is_no_copy_but_an_asynchronous_copy_is():
    assert find_copies(Program(copied_to(FAST)), {0: "a"}) == {}
    assert find_copies(Program(copied_to(MAIN)), {0: "a"}) == {"a": "copy-start"}


@pytest.mark.parametrize(
    "text",
    [None, "", "module @main {}", copied_to(MAIN)[:-1], copied_to(MAIN).replace("%start =", "=")],
    ids=["none", "empty", "another language", "cut short", "a strange line"],
)
def test_a_program_that_cannot_be_read_does_not_pass(text):
    with (
        mock.patch("jax.stages.Compiled.as_text", return_value=text),
        pytest.raises(RuntimeError, match="cannot be read, so nothing was checked"),
    ):
        assert_in_place(lambda array: array, jnp.zeros(8))


def test_a_program_that_lacks_the_watched_array_does_not_pass():
    with pytest.raises(RuntimeError, match="no parameter for b"):
        find_copies(Program(copied_to(FAST)), {1: "b"})
