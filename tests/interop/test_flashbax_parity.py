"""The adapter against flashbax itself, on the same random sequences of calls.

Two instances run side by side, with their own data and priorities. Each step has a unique name.
"""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_distributed, slow_but

from jaxreplay.interop import flashbax as ours

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import flashbax as theirs

pytestmark = [
    pytest.mark.usefixtures("quick_compile"),
    pytest.mark.filterwarnings("ignore:::flashbax", "ignore:::chex"),
]

EXAMPLE = {"name": np.int32(0), "obs": np.zeros(2, np.float16)}
INSTANCES, ROWS, BATCHES, MOST_NAMES = 2, 6, 500, 4000


@pytest.fixture(autouse=True)
def _as_flashbax_needs():
    with jax.numpy_rank_promotion("allow"):
        yield


def each_alone(fn):
    compiled = jax.jit(fn)

    def run(*args):
        results = [compiled(*jax.tree.map(lambda x, i=i: x[i], args)) for i in range(INSTANCES)]
        return jax.tree.map(lambda *each: np.stack(each), *results)

    return lambda *args: run(*jax.device_get(args))


TRANSFORMS = {"jit": each_alone, "vmap": lambda fn: jax.jit(jax.vmap(fn)), "pmap": jax.pmap}


def windows(length, period, room):
    sizes = {"sample_sequence_length": length, "period": period, "min_length_time_axis": 5}
    return {"add_batch_size": 2, "sample_batch_size": ROWS, **sizes, **room}


PLAIN = {"max_length": 13, "min_length": 5, "sample_batch_size": ROWS}
# The arguments of each kind, and the leading axes of its adds.
CASES = {
    "item-single": (PLAIN, [()]),
    "item-batches": (PLAIN | {"add_batches": True}, [(1,), (5,)]),
    "item-sequences": (PLAIN | {"add_sequences": True}, [(4,)]),
    "item-both": (PLAIN | {"add_batches": True, "add_sequences": True}, [(2, 3)]),
    "flat-single": (PLAIN, [()]),
    "flat-envs": (PLAIN | {"add_batch_size": 3}, [(3,)]),
    "flat-sequences": (PLAIN | {"add_sequences": True}, [(1,), (4,)]),
    "flat-both": (PLAIN | {"add_batch_size": 2, "add_sequences": True}, [(2, 1), (2, 6)]),
    "trajectory-every": (windows(3, 1, {"max_size": 19}), [(2, 1), (2, 4)]),
    "trajectory-period": (windows(4, 3, {"max_length_time_axis": 14}), [(2, 1), (2, 5)]),
    "trajectory-gaps": (windows(2, 4, {"max_length_time_axis": 12}), [(2, 3), (2, 12)]),
}
RUNS = [
    f"{kind}{case} {transform}"
    for kind in ("", "prioritised_")
    for case in CASES
    for transform in (TRANSFORMS if case.endswith(("both", "period")) else ["jit"])
]


class Steps:
    def __init__(self):
        self.count = 0

    def new(self, lead):
        shape = (INSTANCES, *lead)
        names = self.count + 1 + np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
        self.count += names.size
        return {"name": names, "obs": np.stack([names % 7, names % 5], -1).astype(np.float16)}


def examples():
    return jax.tree.map(lambda field: np.stack([field] * INSTANCES), EXAMPLE)


def keys(seed):
    return np.uint32([[seed, instance] for instance in range(INSTANCES)])


def leaves(tree):
    return [(x.dtype, x.tolist()) for x in map(np.asarray, jax.tree.leaves(tree))]


def first_names(experience, lead):
    names = jax.tree.leaves(experience)[0]
    return names.reshape(*names.shape[:lead], -1)[..., 0]


class Driver:
    def __init__(self, buffer, transform):
        def draw(state, key):
            return jax.vmap(buffer.sample, (None, 0))(state, jax.random.split(key, BATCHES))

        def prioritise(state, key, by_name):
            sample = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), draw(state, key))
            priorities = by_name[first_names(sample.experience, 1)]
            return buffer.set_priorities(state, sample.indices, priorities)

        self.state = transform(buffer.init)(examples())
        self.add, self.can_sample = transform(buffer.add), transform(buffer.can_sample)
        self.draw, self.prioritise = transform(draw), transform(prioritise)

    def shown(self):
        state = self.state
        return leaves((state.experience, state.current_index, state.is_full))


def drawn(sample, instance):
    """Every distinct row with its reported probability, and the row of each draw."""
    fields = [np.asarray(x[instance]) for x in jax.tree.leaves(sample.experience)]
    rows = np.hstack([x.reshape(BATCHES * ROWS, -1).astype(np.float64) for x in fields])
    distinct, first, which = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    if not hasattr(sample, "probabilities"):
        return distinct, np.full(len(distinct), 1 / len(distinct)), which
    return distinct, np.ravel(sample.probabilities[instance])[first], which


def assert_same_draws(our_sample, their_sample):
    def shapes(experience):
        named = jax.tree_util.tree_leaves_with_path(experience)
        return [(jax.tree_util.keystr(path), x.shape, x.dtype) for path, x in named]

    assert shapes(our_sample.experience) == shapes(their_sample.experience)
    for instance in range(INSTANCES):
        our_rows, our_probabilities, which = drawn(our_sample, instance)
        their_rows, their_probabilities, _ = drawn(their_sample, instance)
        assert our_rows.tolist() == their_rows.tolist()
        np.testing.assert_allclose(our_probabilities, their_probabilities, rtol=1e-3)
        if len(our_rows) > 1:
            assert_distributed(which, their_probabilities)


def priorities_for(weights):
    """flashbax rounds the weight of a new item down to a whole number, so all are just over one."""
    return np.float32((weights + 1e-4) ** (1 / 0.6))


QUICK = (
    "prioritised_trajectory-period vmap",
    "trajectory-period jit",
    "prioritised_item-both pmap",
    "flat-both vmap",
)


@pytest.mark.parametrize("run", slow_but(RUNS, *QUICK))
def test_the_same_rows_are_stored_and_drawn_with_the_same_probabilities(run):
    name, transform = run.split()
    arguments, leads = CASES[name.removeprefix("prioritised_")]
    make = f"make_{name.split('-')[0]}_buffer"
    pair = [
        Driver(getattr(fbx, make)(**arguments), TRANSFORMS[transform]) for fbx in (ours, theirs)
    ]
    we, they = pair
    rng, steps, compared = np.random.default_rng(0), Steps(), 0

    for turn in range(30):
        batch = steps.new(leads[rng.integers(len(leads))])
        for each in pair:
            each.state = each.add(each.state, batch)
        assert we.shown() == they.shown()
        ready = leaves(they.can_sample(they.state))
        assert leaves(we.can_sample(we.state)) == ready
        if not all(ready[0][1]):
            continue
        assert_same_draws(*(each.draw(each.state, keys(turn)) for each in pair))
        compared += 1
        if "prioritised" in name and rng.random() < 0.5:
            # They rise, so that a window's first step and its last see different maxima.
            weights = rng.integers(2 + turn, 4 + 2 * turn, (INSTANCES, MOST_NAMES))
            by_name = priorities_for(weights)
            for each in pair:
                each.state = each.prioritise(each.state, keys(turn), by_name)
    assert compared > 20
    assert np.all(we.state.is_full)


@pytest.mark.parametrize("exponent", [0.0, pytest.param(1.0, marks=pytest.mark.slow)])
def test_a_priority_of_zero_is_never_drawn_under_any_exponent(exponent):
    arguments = PLAIN | {"add_batches": True, "priority_exponent": exponent}
    batch, samples = Steps().new((8,)), []
    by_name = np.tile(np.float32([0, 1, 4, 2]), (INSTANCES, 5))
    for fbx in (ours, theirs):
        driver = Driver(fbx.make_prioritised_item_buffer(**arguments), TRANSFORMS["vmap"])
        state = driver.prioritise(driver.add(driver.state, batch), keys(0), by_name)
        samples.append(driver.draw(state, keys(1)))
    assert_same_draws(*samples)
    assert len(drawn(samples[0], 0)[0]) == 6


@pytest.mark.parametrize("transform", slow_but(TRANSFORMS, "vmap"))
def test_a_queue_gives_the_same_steps_and_indices(transform):
    def follow(fbx):
        queue = fbx.make_trajectory_queue(12, 2, add_sequence_length=3, sample_sequence_length=2)
        names = ("init", "add", "sample", "can_add", "can_sample")
        init, add, sample, can_add, can_sample = (
            TRANSFORMS[transform](getattr(queue, name)) for name in names
        )
        rng, steps, state = np.random.default_rng(0), Steps(), init(examples())
        for turn in range(80):
            possible = np.all(can_add(state)), np.all(can_sample(state))
            wants_to_add = rng.random() < (0.7 if turn < 40 else 0.2)
            if possible[0] and (wants_to_add or not possible[1]):
                state = add(state, steps.new((2, 3)))
            else:
                state, taken = sample(state)
                yield leaves(taken.experience)
            yield possible, leaves((state.read_index, state.write_index, state.is_full))
            if np.all(state.is_full):
                yield "full", leaves(state.experience)

    seen = list(follow(ours))
    assert seen == list(follow(theirs))
    assert any(event[0] == "full" for event in seen)


@pytest.mark.parametrize("transform", slow_but(TRANSFORMS, "jit"))
@pytest.mark.parametrize("kind", slow_but(["flat", "prioritised_item"], "flat"))
def test_a_mixer_gives_each_buffer_the_same_rows_of_the_batch(kind, transform):
    def mixed(fbx):
        make = getattr(fbx, f"make_{kind}_buffer")
        buffers = [make(40, 2, 20, add_sequences=True) for _ in range(4)]
        mixer = fbx.make_mixer(buffers, 20, proportions=[1, 0, 3, 2.5])

        def run(key):
            empty = [buffer.init(jnp.int32(0)) for buffer in buffers]
            states = [buffers[i].add(empty[i], jnp.full(4 + i, i + 1)) for i in range(4)]
            sample = mixer.sample(states, key)
            ready = mixer.can_sample(states), mixer.can_sample([*states[:3], empty[3]])
            return sample.experience, jnp.round(1 / getattr(sample, "probabilities", 1)), ready

        return leaves(TRANSFORMS[transform](run)(keys(0)))

    result = mixed(ours)
    assert result == mixed(theirs)
    assert result[0][1][0] == [1] * 4 + [3] * 9 + [4] * 7


def test_one_of_flashbaxs_states_is_refused_and_its_experience_can_be_added():
    adapter, peer = (fbx.make_item_buffer(4, 1, 2, True, True) for fbx in (ours, theirs))
    state = peer.add(peer.init(jnp.int32(0)), jnp.arange(4)[None])
    with pytest.raises(ValueError, match="add its experience to an empty state"):
        adapter.sample(state, keys(0)[0])
    assert adapter.add(adapter.init(0), state.experience).experience.tolist() == [[0, 1, 2, 3]]
