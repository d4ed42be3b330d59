"""What type checkers and profilers see."""

import jax
import pytest
from helpers import KEY

import jaxreplay as jxr


@pytest.mark.parametrize("where", [{}, {"bucket": 1}])
def test_each_method_has_its_name_in_the_compiled_program(where):
    buffer = jxr.Bucketed(jxr.prioritized(8), 2) if where else jxr.prioritized(8)

    def step(state):
        state, batch = buffer.pop(buffer.add(state, 1, **where), KEY, 2, **where)
        state = buffer.evict(buffer.update_priorities(state, batch.ids, 2.0), batch.ids)
        return state, buffer.sample(state, KEY, 2, **where), buffer.stats(state)

    program = jax.jit(step).lower(jax.eval_shape(buffer.init, 0)).compiler_ir()
    program = program.operation.get_asm(enable_debug_info=True)
    for name in ("add", "pop", "update_priorities", "evict", "sample", "stats"):
        assert f"/jaxreplay.{name}/" in program


@pytest.mark.slow
def test_a_type_checker_follows_the_data_of_a_batch(tmp_path):
    from mypy import api

    (tmp_path / "use.py").write_text(
        "import jaxreplay as jxr\n"
        "def learn(batch: jxr.Batch[jxr.Transition], plain: jxr.Batch) -> None:\n"
        "    batch.trim().data.discount, plain.data.anything\n"
        "    batch.data.terminated\n"
    )
    report = api.run([str(tmp_path / "use.py"), "--follow-imports=silent"])[0]
    assert ':4: error: "Transition" has no attribute "terminated"' in report
    assert "Found 1 error" in report
