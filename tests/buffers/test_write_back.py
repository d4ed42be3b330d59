"""`update_items`, `window_ids` and `view=`, beyond what the laws cover."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_distributed, bits, counts, held, keys

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")

STEP = jxr.Step(0, 0, 0.0, 0, False, False, extras={"z": np.zeros(2, np.float32)})


def episode(buffer, length=6):
    obs = np.arange(length)[:, None]
    extras = {"z": np.zeros((length, 1, 2))}
    steps = jxr.Step(obs, obs, 1.0 + obs, obs + 1, obs == length - 1, obs < 0, extras)
    return buffer.add(buffer.init(STEP), steps)


def test_burn_in_is_written_too_and_padding_names_nothing():
    buffer = jxr.TrajectoryBuffer(16, view=jxr.Sequences(3, period=4, burn_in=1))
    state = episode(buffer)
    ids = buffer.window_ids(state, buffer.sample(state, None, 3, by=jxr.Oldest()).ids)
    z = jnp.broadcast_to(jnp.arange(1.0, 13).reshape(3, 4, 1), (3, 4, 2))
    state = buffer.update_items(state, ids, jxr.Step(None, None, None, None, None, None, {"z": z}))
    windows = buffer.contents(state).trim().data
    assert windows.extras["z"][..., 0].tolist() == [[0, 2, 3, 4], [5, 6, 7, 0]]
    assert counts(buffer.stats(state)) == {"added": 6}
    state = buffer.update_priorities(state, ids, z[..., 0])
    assert buffer.contents(state).trim().priority.tolist() == [2, 6]


@pytest.mark.parametrize("wrapper", ["mixed", "sharded"])
def test_windows_are_written_back_through_a_wrapper(wrapper):
    inner = jxr.SequenceBuffer(5, length=2, sampler=jxr.Prioritized())
    records = np.arange(1, 15).reshape(7, 2)
    if wrapper == "mixed":
        buffer = jxr.Mixed([inner, inner])
        state = tuple(inner.add(inner.init(0), records[:, [i]]) for i in (0, 1))
    else:
        buffer = jxr.Sharded(inner, jax.make_mesh((2,), ("data",)), "data")
        state = buffer.add(buffer.init(0), records)

    @jax.jit
    def negate(state):
        batch = buffer.sample(state, KEY, 4)
        return buffer.update_items(state, buffer.window_ids(state, batch.ids), -batch.data), batch

    state, batch = negate(state)
    states = zip(buffer.buffers, state, strict=True) if wrapper == "mixed" else [(buffer, state)]
    stored = {record for pair in states for window in held(*pair) for record in window}
    drawn = set(np.ravel(batch.data).tolist())
    assert stored == {-record if record in drawn else record for record in range(5, 15)}


def test_under_vmap_and_scan_each_instance_writes_and_takes_its_own():
    buffer = jxr.SequenceBuffer(8, length=2, period=2, sampler=jxr.LeastUsed())

    def run(scale):
        def step(state, key):
            state, batch = buffer.take(state, key, 2)
            ids = buffer.window_ids(state, batch.ids)
            return buffer.update_items(state, ids, batch.data * scale), None

        state = buffer.add(buffer.init(0), jnp.arange(8)[:, None])
        return buffer.contents(jax.lax.scan(step, state, keys(4))[0]).data[:4].ravel()

    assert jax.vmap(run)(jnp.array([2, 3])).tolist() == [
        [record * scale**2 for record in range(8)] for scale in (2, 3)
    ]


def test_a_traced_horizon_is_clipped_and_compiles_once():
    buffer, traces = jxr.TrajectoryBuffer(16, view=jxr.NStep(3)), []

    @jax.jit
    def first(state, horizon, gamma):
        traces.append(horizon)
        view = jxr.NStep(3, gamma, horizon=horizon)
        data = buffer.sample(state, None, 1, by=jxr.Oldest(), view=view).data
        return data.reward[0], data.discount[0], data.next_obs[0]

    state = episode(buffer)
    found = [np.array(first(state, horizon, 0.5)).tolist() for horizon in (-5, 1, 2, 3, 9)]
    assert found == [[1, 0.5, 1]] * 2 + [[2, 0.25, 2]] + [[2.75, 0.125, 3]] * 2
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("strategy", "gamma", "weights"),
    [
        ("episode", 0.5, [0, 0, 0, 1, 1, 1, 1, 1, 1]),
        ("geometric", 0.5, [0, 0, 0, 0, 0, 8, 4, 2, 1]),
        ("geometric", 1.0, [0, 0, 0, 0, 0, 1, 1, 1, 1]),
    ],
)
def test_goals_have_the_strategys_distribution(strategy, gamma, weights):
    view = jxr.Hindsight(
        lambda obs: obs,
        lambda step, goal: goal,
        relabel_fn=lambda obs, goal: obs,
        strategy=strategy,
        share=1.0,
        gamma=gamma,
    )
    buffer = jxr.TrajectoryBuffer(7, view=view)  # The first two of eight steps have left.
    data = jax.device_get(buffer.sample(episode(buffer, 8), KEY, 60_000).data)
    assert_distributed(data.reward[data.obs == 4].astype(int), weights)


def test_a_buffer_that_counts_no_uses_keeps_no_bytes_for_them():
    plain, counting = jxr.uniform(2**12), jxr.uniform(2**12, max_uses=3)
    assert counting.nbytes(0) - plain.nbytes(0) == 4 * 2**12
    assert "table0_uses" not in jxr.saving.to_arrays(plain, plain.init(0))


def test_a_journal_goes_on_after_a_write_back_and_a_checkpoint(tmp_path):
    buffer = jxr.fifo(4)
    state, receipt = buffer.offer(buffer.init(0), [1, 2])
    with jxr.Journal(tmp_path / "journal") as journal:
        journal.append(buffer, state)
        state = buffer.update_items(state, receipt.ids, [10, 20])
        state = jxr.saving.from_arrays(jxr.saving.to_arrays(buffer, state), buffer, 0)
        assert journal.append(buffer, buffer.add(state, 3)).written == 1
        assert held(buffer, journal.restore(buffer, 0)) == [10, 20, 3]


WINDOWS = jxr.TrajectoryBuffer(16, view=jxr.Sequences(3, burn_in=1))
MISTAKES = {
    r'items\["obs"\] cannot be written': lambda r, ids: r.update_items(ids, {"obs": [1, 2]}),
    r'items\["terminated"\] cannot': lambda r, ids: r.update_items(ids, {"terminated": [1, 0]}),
    r'\["extras"\]\["y"\] cannot': lambda r, ids: r.update_items(ids, {"extras": {"y": [1, 2]}}),
    r'items\["reward"\] has shape \(3,\)': lambda r, ids: r.update_items(ids, {"reward": [1] * 3}),
    r'\["action"\] has dtype float64': lambda r, ids: r.update_items(ids, {"action": [0.5, 1]}),
    r'\["action"\]\[1\] is 4294967296': lambda r, ids: r.update_items(
        ids, {"reward": [1, 1], "action": [0, 2**32]}
    ),
    "holds no field to write": lambda r, ids: r.update_items(ids, {}),
    "needs more later steps": lambda r, ids: r.sample(1, view=jxr.Sequences(4)),
    "needs more earlier steps": lambda r, ids: r.get(ids, view=jxr.NStep(history=3)),
    "differs in period": lambda r, ids: r.sample(1, view=jxr.Sequences(2, period=2)),
    "draws no windows": lambda r, ids: r.window_ids(ids, view=jxr.NStep()),
    "horizon must be from 1 to 2": lambda r, ids: r.sample(1, view=jxr.NStep(2, horizon=3)),
    "take goes by each item's uses": lambda r, ids: r.take(1),
    r"by=LeastUsed\(\) goes by": lambda r, ids: r.sample(1, by=jxr.LeastUsed()),
    "max_uses must be at least 1": lambda r, ids: jxr.uniform(4, max_uses=0),
    "a buffer with unique has none": lambda r, ids: jxr.Stateful(jxr.top_k(4), 0).update_items(
        ids, [1, 2]
    ),
    "needs at least 6": lambda r, ids: jxr.SequenceBuffer(5, length=3, num_envs=2),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_bad_write_back_names_the_mistake_and_changes_nothing(message):
    replay = jxr.Stateful(WINDOWS, STEP)
    replay.state = state = episode(WINDOWS)
    with pytest.raises(ValueError, match=message):
        MISTAKES[message](replay, replay.contents().ids[:2])
    assert bits(replay.state) == bits(state)


def test_a_journal_refuses_another_run_that_has_written_back(tmp_path):
    buffer = jxr.fifo(10)
    items = np.arange(9)
    with jxr.Journal(tmp_path / "journal") as journal:
        journal.append(buffer, buffer.add(buffer.init(0), items))
    other, receipt = buffer.offer(buffer.init(0), 100 + np.arange(10))
    other = buffer.update_items(other, receipt.ids[9:], [-1])
    with jxr.Journal(tmp_path / "journal") as journal:
        with pytest.raises(ValueError, match="may be from another run"):
            journal.append(buffer, other)
        state = journal.restore(buffer, 0)
        assert held(buffer, state) == items.tolist()
        journal.append(buffer, buffer.update_items(state, receipt.ids[:9], items + 10))
        assert held(buffer, journal.restore(buffer, 0)) == (items + 10).tolist()


def test_a_journal_refuses_a_state_from_before_a_write_back_or_a_use(tmp_path):
    buffer = jxr.fifo(4, max_uses=3)
    before, receipt = buffer.offer(buffer.init(0), [1, 2])
    later = {
        "written": buffer.update_items(before, receipt.ids[:1], [10]),
        "used": buffer.take(before, None, 1)[0],
    }
    for name, state in later.items():
        with jxr.Journal(tmp_path / name) as journal:
            journal.append(buffer, state)
            with pytest.raises(ValueError, match="it is behind it"):
                journal.append(buffer, before)
