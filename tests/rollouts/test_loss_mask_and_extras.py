"""A rollout's `loss_mask` and `extras` stay with its tokens, in buffers and in packed rows."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import bits, slow_but

import jaxreplay as jxr
from jaxreplay import saving

pytestmark = pytest.mark.usefixtures("quick_compile")

SIZES = {"max_prompt_length": 3, "max_generated_length": 5}
DTYPES = {"version": np.int32, "reference": np.float32}
EXAMPLE = jxr.Rollout.example(**SIZES, loss_mask=True, extras=DTYPES)


def random_lists(rng, n, longest=5):
    lengths = rng.integers(0, longest + 1, n)

    def per_token(low, high, scale=1):
        return [(rng.integers(low, high, length) * scale).tolist() for length in lengths]

    return {
        "prompt_ids": [rng.integers(1, 99, rng.integers(0, 4)).tolist() for _ in range(n)],
        "generated_ids": per_token(1, 99),
        "log_probs": per_token(1, 99, -0.25),
        "loss_mask": per_token(0, 2),
        "extras": {"version": per_token(1, 99), "reference": per_token(1, 99, -0.5)},
        "reward": 0,
        "generation_step": 0,
    }


def tokens_in_lists(lists, i):
    """Each token is (id, position, is in the loss, log-probability, version, reference)."""
    tokens = [(id_, at, False, 0, 0, 0) for at, id_ in enumerate(lists["prompt_ids"][i])]
    for j, id_ in enumerate(lists["generated_ids"][i][: SIZES["max_generated_length"]]):
        is_in_loss = bool(lists["loss_mask"][i][j] and tokens)
        extras = [lists["extras"][name][i][j] for name in DTYPES]
        tokens.append((id_, len(tokens), is_in_loss, lists["log_probs"][i][j], *extras))
    return tokens


def tokens_by_source(packed):
    fields = [packed.tokens, packed.positions, packed.loss_mask, packed.log_probs]
    fields += [packed.extras[name] for name in DTYPES]
    found = {}
    for place, source in np.ndenumerate(packed.source):
        found.setdefault(source, []).append(tuple(field[place].item() for field in fields))
    return found


@pytest.mark.parametrize("options", [{}, {"rows": 12}, {"multiple_of": 4}], ids=str)
def test_unpacking_gives_every_token_with_its_mask_and_extras(options):
    rng = np.random.default_rng(0)
    for _ in range(30):
        lists = random_lists(rng, 12, longest=7)
        rollouts = jxr.Rollout.from_lists(**lists, **SIZES, truncate=True)
        groups = jax.tree.map(lambda field: field.reshape(3, 4, *field.shape[1:]), rollouts)
        found = tokens_by_source(jxr.pack(groups, 13, **options))
        assert set(found.pop(-1, [])) <= {(0, 0, False, 0, 0, 0)}
        assert [found.get(i, []) for i in range(12)] == [
            tokens_in_lists(lists, i) for i in range(12)
        ]


def test_an_extra_keeps_its_dtype_and_python_numbers_get_32_bits():
    extras = {"half": [np.ones(1, jnp.bfloat16), []], "count": [[1], []], "real": [[0.5], []]}
    rollouts = jxr.Rollout.from_lists(
        [[1], [2]], [[3], []], [[-1], []], 0, 0, **SIZES, extras=extras
    )
    example = jxr.Rollout.example(1, 1, extras={"half": jnp.bfloat16, "count": int, "real": float})
    for record in example, rollouts, jxr.pack(rollouts, 4):
        dtypes = {name: str(values.dtype) for name, values in record.extras.items()}
        assert dtypes == {"half": "bfloat16", "count": "int32", "real": "float32"}


def test_a_batch_of_empty_generations_fits_extras_of_any_dtype():
    lists = random_lists(np.random.default_rng(0), 2, longest=0)
    replay = jxr.Stateful(jxr.fifo(2), EXAMPLE)
    replay.add(jxr.Rollout.from_lists(**lists, **SIZES))
    assert len(replay) == 2


LISTS = random_lists(np.random.default_rng(1), 4)
ROLLOUTS = jxr.Rollout.from_lists(**LISTS, **SIZES)
STORAGES = {
    "device": lambda _: None,
    "host": lambda _: jxr.HostStorage(),
    "compressed": lambda _: jxr.HostStorage(compress=True),
    "disk": jxr.DiskStorage,
}
# Each has the buffer of a capacity, and the keywords of an add and of a read.
WRAPPERS = {
    "plain": (jxr.fifo, {}, {}),
    "grouped": (lambda n: jxr.Grouped(jxr.fifo(n), 2, max_open=2), {"group": 0}, {}),
    "bucketed": (lambda n: jxr.Bucketed(jxr.fifo(n), 2), {"bucket": 1}, {"bucket": 1}),
}
CASES = [f"{wrapper} {storage}" for wrapper in WRAPPERS for storage in STORAGES]


def assert_holds_the_rollouts(batch):
    def flat(stored, added):
        return np.reshape(stored, added.shape)

    assert bits(jax.tree.map(flat, batch.trim().data, ROLLOUTS)) == bits(ROLLOUTS)


def rollouts_at(index):
    return jax.tree.map(lambda field: field[index], ROLLOUTS)


@pytest.mark.parametrize("case", slow_but(CASES, "grouped compressed"))
def test_stateful_and_its_checkpoint_keep_the_mask_and_extras(case, tmp_path):
    wrapper, storage = case.split()
    make, route, where = WRAPPERS[wrapper]
    saved = jxr.Stateful(make(4), EXAMPLE, storage=STORAGES[storage](tmp_path / "first"))
    saved.add(rollouts_at(slice(3)), **route)  # This leaves a group unfinished.
    saved.save(tmp_path / "checkpoint")
    loaded = jxr.Stateful(make(4), EXAMPLE, storage=STORAGES[storage](tmp_path / "second"))
    loaded.load(tmp_path / "checkpoint")
    loaded.add(rollouts_at(3), **route)
    assert_holds_the_rollouts(loaded.contents(**where))


@pytest.mark.parametrize("wrapper", slow_but(WRAPPERS, "plain"))
def test_to_arrays_and_resize_keep_the_mask_and_extras(wrapper):
    make, route, where = WRAPPERS[wrapper]
    small, large = make(4), make(6)
    state = small.add(small.init(EXAMPLE), rollouts_at(slice(3)), **route)
    state = saving.from_arrays(saving.to_arrays(small, state), small, EXAMPLE)
    state = large.add(jxr.resize(small, state, large), rollouts_at(3), **route)
    assert_holds_the_rollouts(large.contents(state, **where))


def test_a_journal_keeps_the_mask_and_extras(tmp_path):
    buffer = jxr.fifo(4)
    with jxr.Journal(tmp_path / "journal") as journal:
        journal.append(buffer, buffer.add(journal.restore(buffer, EXAMPLE), ROLLOUTS))
    with jxr.Journal(tmp_path / "journal") as journal:
        assert_holds_the_rollouts(buffer.contents(journal.restore(buffer, EXAMPLE)))


@pytest.mark.filterwarnings("ignore:.*flatten-up-to:DeprecationWarning")  # From JAX 0.4.33.
@pytest.mark.parametrize("field", ["loss_mask", "extras"])
@pytest.mark.parametrize("is_stored", [False, True])
def test_add_names_a_field_that_only_the_rollouts_or_only_the_example_has(field, is_stored):
    example = EXAMPLE if is_stored else EXAMPLE._replace(**{field: None})
    without = ROLLOUTS._replace(**{field: None})
    fitting, unfitting = (ROLLOUTS, without) if is_stored else (without, ROLLOUTS)
    buffer = jxr.fifo(4)
    with pytest.raises(ValueError, match=f"^items.{field}"):
        buffer.add(buffer.init(example), unfitting)
    replay = jxr.Stateful(buffer, example)
    replay.add(fitting)  # Later adds of this shape take the quick checks.
    with pytest.raises(ValueError, match=f"^items.{field}"):
        replay.add(unfitting)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss_mask": True}, "loss_mask must have one sequence for each of the 1 rollouts"),
        ({"loss_mask": [[1, 1], [1]]}, "loss_mask must have one sequence for each"),
        ({"loss_mask": [[1]]}, "loss_mask[0] has shape (1,), but generated_ids[0] has (2,)"),
        ({"loss_mask": [[1, 2]]}, "loss_mask[0][1] is 2"),
        ({"extras": [[1, 2]]}, "extras must be a dict"),
        ({"extras": {"kl": [[1, 2, 3]]}}, 'extras["kl"][0] has shape (3,)'),
        ({"extras": {"word": [["a", "b"]]}}, 'extras["word"][0] is'),
        ({"extras": {"time": [[1, 2**40]]}}, "which does not fit int32"),
    ],
)
def test_from_lists_names_a_bad_mask_or_extra(change, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jxr.Rollout.from_lists([[1]], [[2, 3]], [[-1, -2]], 0, 0, **SIZES, **change)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_mask": np.ones(2, bool)}, "loss_mask must be False or True"),
        ({"extras": ["kl"]}, "extras must be a dict"),
        ({"extras": {"kl": 0.0}}, 'extras["kl"] must be a dtype'),
        ({"extras": {"word": str}}, 'extras["word"] has dtype <U1'),
    ],
)
def test_example_names_a_bad_option(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jxr.Rollout.example(2, 2, **options)
