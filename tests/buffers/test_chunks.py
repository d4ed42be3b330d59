"""Chunks against the rules of LeRobot and of Q-chunking, and the frames that a batch reads."""

import collections

import jax
import numpy as np
import pytest
from helpers import KEY, bits, keys

import jaxreplay as jxr
from jaxreplay._storage.columns import Column

pytestmark = pytest.mark.usefixtures("quick_compile")

LENGTHS = np.array([1, 7, 3, 12, 4, 5])
ROWS = LENGTHS.sum()
STOP = np.repeat(np.cumsum(LENGTHS), LENGTHS)  # For each row, the one after its episode.
START = STOP - np.repeat(LENGTHS, LENGTHS)
IS_LAST = np.arange(ROWS) == STOP - 1
PIXELS, STATE, ACTION, EXTRA = 48, 8, 12, 20  # The bytes of each, by which a read is told.

rng = np.random.default_rng(0)
OBS = {
    "pixels": rng.integers(1, 256, (ROWS, 4, 4, 3), np.uint8),
    "state": rng.random((ROWS, 2), np.float32),
}
LOG = jxr.Step(
    obs=OBS,
    action=rng.random((ROWS, 3), np.float32),
    reward=rng.normal(size=ROWS).astype(np.float32),
    next_obs=jax.tree.map(lambda field: np.roll(field, -1, axis=0), OBS),
    terminated=IS_LAST & (STOP % 2 == 1),
    truncated=IS_LAST & (STOP % 2 == 0),
    extras=rng.random((ROWS, 5), np.float32),
)
EXAMPLE = jax.tree.map(lambda field: field[0], LOG)


def filled(view, storage=None):
    replay = jxr.Stateful(jxr.TrajectoryBuffer(64, view=view), EXAMPLE, storage=storage)
    replay.add(LOG, env=0)
    return replay


def every_row(view):
    return filled(view).contents().trim().data


def rows_at(deltas):
    """LeRobot's rule: a row outside the episode is its nearest one, and is flagged as padding."""
    wanted = np.arange(ROWS)[:, None] + np.array(deltas)
    is_pad = (wanted < START[:, None]) | (wanted >= STOP[:, None])
    return np.clip(wanted, START[:, None], STOP[:, None] - 1), is_pad


@pytest.fixture
def rows_read(monkeypatch):
    """Counts the rows that the host's storages read, by their width in bytes."""
    counts = collections.Counter()
    read = Column.read

    def counting(column, slot):
        counts[column.width] += len(slot)
        return read(column, slot)

    monkeypatch.setattr(Column, "read", counting)
    return counts


@pytest.mark.parametrize("horizon", [1, 4, 16])
def test_chunks_and_masks_follow_the_rule_of_lerobot(horizon):
    chunks = every_row(jxr.Chunks(horizon, history=2))
    obs_rows, _ = rows_at([-1, 0])
    action_rows, action_is_pad = rows_at(range(horizon))
    assert bits(chunks.obs) == bits({name: field[obs_rows] for name, field in OBS.items()})
    assert bits((chunks.action, chunks.mask)) == bits((LOG.action[action_rows], ~action_is_pad))
    assert bits(chunks.extras) == bits(LOG.extras)
    assert (chunks.reward, chunks.discount, chunks.next_obs) == (None, None, None)


def test_returns_are_those_of_q_chunking():
    horizon, gamma = 4, 0.9
    chunks = every_row(jxr.Chunks(horizon, gamma=gamma))

    # Q-chunking runs over the flat log, and flags a chunk that meets an end before its last row.
    total, bootstraps, is_whole = np.zeros(ROWS), np.ones(ROWS), np.ones(ROWS, bool)
    for i in range(horizon):
        row = np.minimum(np.arange(ROWS) + i, ROWS - 1)
        total += is_whole * gamma**i * LOG.reward[row]
        bootstraps = np.where(is_whole, 1 - LOG.terminated[row], bootstraps)
        if i < horizon - 1:
            is_whole &= ~IS_LAST[row]

    assert chunks.mask[:, -1].tolist() == is_whole.tolist()
    np.testing.assert_allclose(chunks.reward, total, atol=1e-6)
    taken = np.minimum(STOP - np.arange(ROWS), horizon)
    np.testing.assert_allclose(chunks.discount, bootstraps * gamma**taken, rtol=1e-6)
    last_row = np.arange(ROWS) + taken - 1
    assert bits(chunks.next_obs["state"]) == bits(LOG.next_obs["state"][last_row])


def test_gamma_can_be_mapped_over():
    buffer = jxr.TrajectoryBuffer(64, view=jxr.Chunks(3))
    state = buffer.add(buffer.init(EXAMPLE), LOG, env=0)

    def sample(key, gamma):
        return buffer.sample(state, key, 8, view=jxr.Chunks(3, gamma=gamma)).data

    mapped = jax.jit(jax.vmap(sample))(keys(2), np.float32([0.5, 0.25]))
    assert bits(jax.tree.map(lambda field: field[1], mapped)) == bits(sample(keys(2)[1], 0.25))


@pytest.mark.parametrize("make_view", [jxr.NStep, jxr.Chunks])
def test_a_history_by_key_stacks_only_the_keys_that_it_names(make_view):
    by_key = every_row(make_view(2, gamma=0.5, history={"pixels": 3}))
    stacked = every_row(make_view(2, gamma=0.5, history=3))
    assert bits(by_key.obs) == bits(
        {"pixels": OBS["pixels"][rows_at([-2, -1, 0])[0]], "state": OBS["state"]}
    )
    newest_state = stacked.next_obs["state"][:, -1]
    assert bits(by_key.next_obs) == bits(stacked.next_obs | {"state": newest_state})


def test_a_history_may_be_nested_and_padded_with_zeros():
    history = {"cameras": {"wrist": 2}, "arm": 3}
    buffer = jxr.TrajectoryBuffer(8, view=jxr.NStep(history=history, padding="zeros"))
    history["arm"] = 9  # The view has its own copy.
    obs = {"cameras": {"top": 1, "wrist": 2}, "arm": (3, 4), "time": 5}
    step = jxr.Step(obs, 0, 0.0, obs, False, False)
    batch = buffer.sample(buffer.add(buffer.init(step), step), KEY, 1)
    shown = jax.tree.map(lambda field: field[0].tolist(), batch.data.obs)
    assert shown == {
        "cameras": {"top": 1, "wrist": [0, 2]},
        "arm": ([0, 0, 3], [0, 0, 4]),
        "time": 5,
    }
    assert hash(buffer.view) == hash(jxr.NStep(history=history | {"arm": 3}, padding="zeros"))


@pytest.mark.parametrize(
    ("view", "fields", "expected"),
    [
        (jxr.Chunks(16, history=2), None, {PIXELS: 2, STATE: 2, ACTION: 16, EXTRA: 1}),
        (jxr.Chunks(4, {"state": 3}, 0.9), None, {PIXELS: 2, STATE: 6, ACTION: 4, EXTRA: 1, 4: 4}),
        (jxr.Chunks(4, 2, 0.9), ["action", "mask"], {ACTION: 4}),
        (jxr.NStep(3, history=2), ["next_obs", "discount"], {PIXELS: 2, STATE: 2}),
        (jxr.Sequences(5), ["reward", "first"], {4: 5}),
        (jxr.NStep(), [], {}),
    ],
    ids=str,
)
def test_only_what_a_batch_returns_is_read_from_the_storage(view, fields, expected, rows_read):
    replay = filled(view, jxr.HostStorage())
    assert len(replay) == ROWS
    rows_read.clear()
    batch = replay.sample(10, fields=fields)
    assert rows_read == {width: 10 * count for width, count in expected.items()}
    assert bits(batch) == bits(filled(view).sample(10, fields=fields))


@pytest.mark.parametrize(
    ("make_view", "message"),
    [
        (lambda: jxr.Chunks(0), "horizon must be at least 1"),
        (lambda: jxr.Chunks(2, gamma=1.5), "gamma must be a finite number"),
        (lambda: jxr.Chunks(2, {"pixels": 0}), r"history\['pixels'\] must be at least 1"),
        (lambda: jxr.NStep(history=[2]), "history must be an integer"),
        (lambda: jxr.Chunks(2, {"image": 2}), r'names \["image"\], but .* only \["pixels"\], '),
        (lambda: jxr.NStep(history={"state": {"x": 2}}), r'names \["state"\]\["x"\], but'),
    ],
)
def test_a_bad_view_is_refused_before_any_step_is_added(make_view, message):
    with pytest.raises(ValueError, match=message):
        jxr.TrajectoryBuffer(64, view=make_view()).init(EXAMPLE)
