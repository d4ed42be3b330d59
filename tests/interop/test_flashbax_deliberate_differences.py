"""Where the adapter departs from flashbax on purpose, and what it says to bad input."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_distributed, bits, keys, slow_but

from jaxreplay.interop import flashbax as fbx
from jaxreplay.testing import assert_in_place

pytestmark = pytest.mark.usefixtures("quick_compile")

ITEMS = fbx.make_prioritised_item_buffer(4, 1, 4, add_batches=True, priority_exponent=1)
WINDOWS = fbx.make_trajectory_buffer(2, 4, 3, 1, 3, max_length_time_axis=8)
QUEUE = fbx.make_trajectory_queue(4, 1, add_sequence_length=3, sample_sequence_length=2)


def holding(*items):
    return ITEMS.add(ITEMS.init(0), np.int32(items))


def test_the_adapter_never_imports_flashbax():
    code = "import sys, jaxreplay.interop.flashbax; assert 'flashbax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_late_priority_leaves_the_item_that_took_the_place_alone():
    state = holding(1, 2, 3, 4)
    indices = ITEMS.sample(state, KEY).indices
    state = ITEMS.set_priorities(ITEMS.add(state, np.int32([5, 6, 7, 8])), indices, jnp.zeros(4))
    assert ITEMS.sample(state, KEY).probabilities.tolist() == [0.25] * 4


def test_a_new_item_gets_the_largest_priority_so_far_without_rounding():
    state = holding(1)
    state = ITEMS.set_priorities(state, ITEMS.sample(state, KEY).indices, jnp.full(4, 1.9))
    state = ITEMS.add(state, np.int32([2]))
    assert ITEMS.sample(state, KEY).probabilities.tolist() == [0.5] * 4


def test_a_bad_priority_is_ignored_and_without_any_weight_nothing_can_be_sampled():
    state = holding(1)
    indices = ITEMS.sample(state, KEY).indices
    state = ITEMS.set_priorities(state, indices, jnp.array([jnp.nan, -1, jnp.inf, jnp.nan]))
    assert ITEMS.sample(state, KEY).probabilities.tolist() == [1] * 4
    assert not ITEMS.can_sample(ITEMS.set_priorities(state, indices, jnp.zeros(4)))


def test_before_a_window_is_whole_a_sample_is_zeros():
    state = WINDOWS.add(WINDOWS.init(0), np.ones((2, 2), int))
    assert not WINDOWS.can_sample(state)
    assert not WINDOWS.sample(state, KEY).experience.any()


def test_a_mixers_share_of_a_prioritised_buffer_is_unbiased():
    mixer = fbx.make_mixer([ITEMS, ITEMS], 2, [1, 1])
    states = [holding(0, 1, 2, 3)] * 2
    drawn = jax.vmap(mixer.sample, (None, 0))(states, keys(2000)).experience
    assert_distributed(drawn[:, 0], [1, 1, 1, 1])


def test_a_mixer_always_gives_a_full_batch_and_calls_a_replaced_sample():
    doubled = ITEMS.replace(sample=lambda *args: jax.tree.map(jnp.array, ITEMS.sample(*args)))
    negated = doubled.replace(
        sample=lambda *args: (drawn := doubled.sample(*args)).replace(experience=-drawn.experience)
    )
    states = [holding(1), holding(2)]
    sample = fbx.make_mixer([ITEMS, negated], 8, [3, 1]).sample(states, KEY)
    assert sample.experience.tolist() == [1] * 6 + [-2] * 2
    with pytest.raises(ValueError, match="samples 4 rows, but its share of the mix is 6"):
        fbx.make_mixer([ITEMS, negated], 8, [1, 3]).sample(states, KEY)


def test_a_queue_loses_no_unread_step_and_gives_none_twice():
    state = QUEUE.add(QUEUE.init(0), np.int32([[1, 2, 3]]))
    state = QUEUE.add(state, np.int32([[4, 5, 6]]))
    assert state.experience.tolist() == [[1, 2, 3, 0]]
    state, first = QUEUE.sample(state)
    after, second = QUEUE.sample(state)
    assert (first.experience.tolist(), second.experience.tolist()) == ([[1, 2]], [[0, 0]])
    assert bits(after) == bits(state)


def test_functions_can_be_replaced_by_compiled_ones_and_take_flashbaxs_keywords():
    buffer = WINDOWS.replace(
        init=jax.jit(WINDOWS.init),
        add=jax.jit(WINDOWS.add, donate_argnums=0),
        sample=jax.jit(WINDOWS.sample),
    )
    state = buffer.add(buffer.init(experience=0), batch=np.ones((2, 3), int))
    assert buffer.sample(state=state, rng_key=jax.random.PRNGKey(0)).experience.all()


def large(kind):
    if "trajectory" in kind:
        buffer = getattr(fbx, f"make_{kind}_buffer")(8, 32, 4, 2, 4, max_size=2**16)
    else:
        buffer = getattr(fbx, f"make_{kind}_buffer")(
            2**16, 1, 32, True, True if "item" in kind else 8
        )
    return buffer, jax.eval_shape(buffer.init, jnp.zeros(9))


KINDS = [kind + name for kind in ("", "prioritised_") for name in ("item", "flat", "trajectory")]


@pytest.mark.optimized
@pytest.mark.parametrize("kind", slow_but(KINDS, "prioritised_trajectory"))
def test_a_compiled_loop_copies_no_store(kind):
    buffer, empty = large(kind)

    def step(state, key):
        state = buffer.add(state, jax.random.uniform(key, (8, 2, 9)))
        sample = buffer.sample(state, key)
        errors = jax.tree.leaves(sample.experience)[0].reshape(32, -1).sum(axis=1)
        if "prioritised" in kind:
            state = buffer.set_priorities(state, sample.indices, errors)
        return state, errors

    assert_in_place(lambda state: jax.lax.scan(step, state, keys(3)), empty)


def add(batch):
    return WINDOWS.add(WINDOWS.init({"x": np.zeros(2, np.uint8)}), batch)


MISTAKES = {
    "batch['x'] has shape (3, 5, 2), but must have (add_batch_size=2, time=5, 2)": lambda: add(
        {"x": np.zeros((3, 5, 2), np.uint8)}
    ),
    "has shape (2,), but must have (add_batch_size=2, time, 2)": lambda: add({"x": np.zeros(2)}),
    "batch['x'] is int32, but init was given uint8": lambda: add({"x": jnp.zeros((2, 5, 2), int)}),
    "but init was given a PyTreeDef({'x': *})": lambda: add({"y": np.zeros((2, 5, 2))}),
    "They are not positions": lambda: ITEMS.set_priorities(holding(1), jnp.arange(2), jnp.ones(2)),
    "either max_size or max_length_time_axis": lambda: fbx.make_trajectory_buffer(1, 1, 1, 1, 1),
    "sample_sequence_length is 9, but must be at most": lambda: fbx.make_trajectory_buffer(
        1, 1, 9, 1, 1, max_size=8
    ),
    "cut to a multiple of period, which is 5": lambda: fbx.make_prioritised_trajectory_buffer(
        1, 1, 6, 5, 1, max_size=8
    ),
    "min_length is 9": lambda: fbx.make_flat_buffer(8, 9, 1),
    "max_length must be a whole number of at least 8": lambda: fbx.make_flat_buffer(
        7, 1, 1, False, 4
    ),
    "max_length must be a whole number": lambda: fbx.make_item_buffer(1e6, 1, 1),
    "priority_exponent must be from 0 to 1": lambda: fbx.make_prioritised_item_buffer(
        4, 1, 1, priority_exponent=2
    ),
    "add its experience to an empty state": lambda: WINDOWS.sample(holding(1), KEY),
    "or of one of its kind and sizes": lambda: ITEMS.can_sample(QUEUE.init(0)),
    "time axis is 5": lambda: QUEUE.add(QUEUE.init(0), np.zeros((1, 5), int)),
    "all prioritised, or all uniform": lambda: fbx.make_mixer([ITEMS, WINDOWS], 2, [1, 1]),
    "proportions must be 0 or more": lambda: fbx.make_mixer([ITEMS, ITEMS], 2, [2, -1]),
    "2 buffers, but 1 states": lambda: fbx.make_mixer([ITEMS] * 2, 2, [1, 1]).sample([0], KEY),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_the_adapter_names_a_bad_argument_or_batch(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        MISTAKES[message]()


def test_a_states_experience_cannot_be_assigned():
    with pytest.raises(TypeError, match="experience can only be read"):
        holding(1).replace(experience=jnp.zeros((1, 4)))
