"""Every view against a plain list of episodes: the windows that can be drawn are the true ones."""

import copy
import dataclasses
import itertools
import math

import jax
import numpy as np
import pytest
from devices import as_if_on
from episode_model import Episodes, Moment
from helpers import check_machine, slow_but
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from laws import rows_of

import jaxreplay as jxr

pytestmark = pytest.mark.usefixtures("quick_compile")

ENVS, CHUNK = 2, 9
AIMED = 10_000  # Hindsight's goals are added to an observation in multiples of this.
EXAMPLE = jxr.Step(0, 0, 0.0, 0, False, False, extras=0)
WEIGHTED = jxr.Prioritized(alpha=1, epsilon=0)


def hindsight(strategy):
    return jxr.Hindsight(
        lambda obs: obs,
        lambda step, goal: step.next_obs + step.reward,
        relabel_fn=lambda obs, goal: obs + AIMED * goal,
        strategy=strategy,
        share=0.5,
        gamma=0.5,
    )


KINDS = {
    "one-step-tiny": (2, jxr.NStep(gamma=0.5), jxr.Uniform()),
    "n-step-history": (8, jxr.NStep(3, 0.5, history=3), jxr.Uniform()),
    "n-step-zeros-prioritized": (7, jxr.NStep(2, 0.5, history=4, padding="zeros"), WEIGHTED),
    "sequences-period": (11, jxr.Sequences(3, period=2, burn_in=2), jxr.Uniform()),
    "across": (8, jxr.Sequences(3, burn_in=1, across_episodes=True), jxr.Uniform()),
    "across-period-prioritized": (9, jxr.Sequences(2, 3, 2, across_episodes=True), WEIGHTED),
    "future": (7, hindsight("future"), jxr.Uniform()),
    "final-prioritized": (24, hindsight("final"), WEIGHTED),
    "episode": (7, hindsight("episode"), jxr.Uniform()),
    "geometric": (7, hindsight("geometric"), jxr.Uniform()),
    "horizon": (9, jxr.NStep(3, 0.5, history=2, horizon=2), jxr.Uniform()),
    "chunks": (9, jxr.Chunks(3, history=2), jxr.Uniform()),
    "chunks-returns-prioritized": (8, jxr.Chunks(4, gamma=0.5), WEIGHTED),
    "history-least-used": (8, jxr.NStep(2, 0.5, history=3), jxr.LeastUsed()),
    "sequences-least-used": (11, jxr.Sequences(3, period=2, burn_in=1), jxr.LeastUsed()),
}

# What an environment does at one time. "stay" shows the same observation again.
events = st.sampled_from(
    ["go"] * 6 + ["stay", "skip", "terminate", "truncate", "both", "jump", "bad"]
)
times = st.lists(events, min_size=ENVS, max_size=ENVS)
envs = st.integers(0, ENVS - 1)
long_script = rows_of(events, CHUNK * ENVS)
steady = st.just([["go"] * ENVS] * CHUNK)


@jax.jit
def look(buffer, state, key):
    draws = [buffer.sample(state, key, buffer.capacity, replace=r) for r in (True, False)]
    facts = buffer.size(state), buffer.can_sample(state), buffer.stats(state)
    ends = [buffer.sample(state, None, 3, by=by) for by in (jxr.Oldest(), jxr.Newest())]
    return buffer.contents(state), *draws, ends, *facts


def smaller(view):
    if isinstance(view, jxr.Sequences):
        return dataclasses.replace(view, length=view.length - 1, burn_in=view.burn_in // 2)
    return jxr.NStep(gamma=0.25)


def rows(batch):
    batch = jax.tree.map(np.ndarray.tolist, batch)
    columns = [[None] * len(batch.valid) if field is None else field for field in batch.data]
    return [type(batch.data)(*row) for row in zip(*columns, strict=True)]


class Windows(RuleBasedStateMachine):
    def __init__(self, buffer):
        super().__init__()
        self.buffer, self.state, self.model = buffer, buffer.init(EXAMPLE), Episodes(buffer)
        self.numbers, self.shown = itertools.count(1), [0] * ENVS
        self.chunks = []  # The ids of each chunk, and its steps.

    def act(self, env, event):
        obs = next(self.numbers) if event == "jump" else self.shown[env]
        name = next(self.numbers)
        next_obs = obs if event in ("stay", "bad") else name
        ends = event in ("terminate", "both"), event in ("truncate", "both")
        step = Moment(name, obs, name % 5 - 1.0, next_obs, *ends, priority=name % 4)
        if event == "skip":
            return (obs + 1, name, 9.0, 9, True, True, 9), 1.0, None
        # Half of the episodes start on the observation on which the last one ended.
        self.shown[env] = next(self.numbers) if step.ended and name % 2 else next_obs
        fields = step.fields
        if event == "bad":
            self.model.refuse(env)
            return fields, math.nan, None
        self.model.add(env, step)
        return fields, step.priority, step

    def offer(self, script, shape, env=None):
        """`script` has an event for each row, and by default those are of all environments."""
        envs = np.broadcast_to(np.arange(ENVS) if env is None else env, shape).ravel()
        acts = list(map(self.act, envs, np.ravel(script)))
        fields, priority, steps = zip(*acts, strict=True)
        self.state, receipt = self.buffer.offer(
            self.state,
            jxr.Step(*(np.reshape(column, shape) for column in zip(*fields, strict=True))),
            env=env,
            mask=np.reshape(script, shape) != "skip",
            priority=jax.device_put(np.reshape(priority, shape).astype(np.float32)),
        )
        assert receipt.accepted.tolist() == [step is not None for step in steps]
        return receipt.ids, steps

    @rule(now=times)
    def add_one(self, now):
        self.offer([now], (ENVS,))

    @rule(script=st.lists(times, min_size=CHUNK, max_size=CHUNK) | steady)
    def add_chunk(self, script):
        self.chunks.append(self.offer(script, (CHUNK, ENVS)))

    @rule(event=events, env=envs)
    def add_one_step_of_one_env(self, event, env):
        self.offer([event], (), env)

    @rule(script=long_script, env=envs | rows_of(envs, CHUNK * ENVS))
    def add_steps_by_env(self, script, env):
        self.chunks.append(self.offer(script, (CHUNK * ENVS,), env))

    @rule()
    def add_to_an_env_that_does_not_exist(self):
        self.state = self.buffer.add(self.state, EXAMPLE, env=jax.device_put(np.int32(ENVS)))
        self.model.counts["refused_invalid"] += 1

    @rule(back=st.integers(0, 2))
    def move_within_episodes(self, back):
        offsets = [-30, -4, -2, -1, 0, 1, 2, 5, 2**31 - 1]
        for ids, steps in self.chunks[::-1][back : back + 1]:
            left = self.buffer.steps_left(self.state, ids)
            assert left.tolist() == [self.model.steps_left(step) for step in steps]

            shifted = self.buffer.shift(self.state, ids, np.tile(offsets, (len(ids), 1)))
            found = self.buffer.get(self.state, shifted, view=jxr.NStep(), fields=["action"])
            expected = [[self.model.shifted(step, offset) for offset in offsets] for step in steps]
            names = [[step.name if step else 0 for step in row] for row in expected]
            assert found.data.action.tolist() == names
            assert (found.valid == (shifted.serial != 0)).all()

    @rule(back=st.integers(0, 2), field=st.sampled_from(["obs", "reward", "next_obs"]))
    def get_one_field_of_any_stored_step(self, back, field):
        history = 1 if getattr(self.buffer.view, "across_episodes", False) else 4
        view = jxr.NStep(2, 0.5, history)
        for ids, steps in self.chunks[::-1][back : back + 1]:
            batch = self.buffer.get(self.state, ids, view=view, fields=[field])
            expected = [self.model.stored_field(step, field, 2, history) for step in steps]
            assert batch.valid.tolist() == [value is not None for value in expected]
            stored = [value for value in expected if value is not None]
            assert getattr(batch.trim().data, field).tolist() == stored

    @rule(mask=st.lists(st.booleans(), min_size=ENVS, max_size=ENVS))
    def end_episodes(self, mask):
        self.state = self.buffer.end_episodes(self.state, np.array(mask))
        for env in np.flatnonzero(mask):
            self.model.cut(env)

    @rule(back=st.integers(0, 2), priority=st.sampled_from([0.0, 0.5, 8.0]))
    def update_late(self, back, priority):
        for ids, steps in self.chunks[::-1][back : back + 1]:
            self.state = self.buffer.update_priorities(self.state, ids, priority)
            for step in filter(None, steps):
                step.priority = priority

    @rule(back=st.integers(0, 2), reward=st.sampled_from([-8.0, 4.0]))
    def write_back_late(self, back, reward):
        for ids, steps in self.chunks[::-1][back : back + 1]:
            rewards = {"reward": np.full(len(ids), reward)}
            self.state = self.buffer.update_items(self.state, ids, rewards)
            for step in filter(None, steps):
                step.reward = reward

    @precondition(lambda self: isinstance(self.buffer.view, jxr.Sequences))
    @rule(reward=st.sampled_from([-16.0, 32.0]))
    def write_back_to_windows(self, reward):
        batch = self.buffer.sample(self.state, np.array([1, next(self.numbers)], np.uint32), 2)
        ids = self.buffer.window_ids(self.state, batch.ids)
        rewards = {"reward": np.full(batch.data.reward.shape, reward)}
        self.state = self.buffer.update_items(self.state, ids, rewards)
        names = batch.data.action[batch.data.mask].tolist()
        for step in (s for env in range(ENVS) for s in self.model.stored(env) if s.name in names):
            step.reward = reward

    @precondition(lambda self: self.buffer.sampler == jxr.LeastUsed())
    @rule()
    def take(self):
        key, windows = np.array([1, next(self.numbers)], np.uint32), self.model.windows()
        self.state, batch = self.buffer.take(self.state, key, 3)
        uses = sorted(step.uses for step in windows)
        chances = {step: 1 / uses.count(step.uses) for step in windows}
        steps = self.check(jax.device_get(batch), windows, chances)
        assert len(set(steps)) == len(steps)
        assert [step.uses for step in steps] == uses[:3]
        for step in steps:
            step.uses += 1

    @rule()
    def look_through_another_view(self):
        view, ids = smaller(self.buffer.view), self.buffer.contents(self.state).ids
        other = copy.copy(self.model)
        other.view = view
        expected = [other.windows()[step] for step in self.model.windows()]
        assert rows(self.buffer.get(self.state, ids, view=view).trim()) == expected

    @rule(back=st.integers(0, 2))
    def get_all_fields_by_name(self, back):
        """That gives every window which is stored, whatever the period or the strategy says."""
        view = self.buffer.view
        other = copy.copy(self.model)
        if isinstance(view, jxr.Sequences):
            other.view = dataclasses.replace(view, period=1)
        elif isinstance(view, jxr.Hindsight):
            other.view = jxr.NStep(gamma=view.gamma)
        elif isinstance(view, jxr.NStep) and view.horizon:
            other.view = jxr.NStep(view.horizon, view.gamma, view.history)
        windows = other.windows()
        for ids, steps in self.chunks[::-1][back : back + 1]:
            fields = self.buffer.get(self.state, ids).data._fields
            batch = self.buffer.get(self.state, ids, fields=fields)
            assert batch.valid.tolist() == [step in windows for step in steps]
            assert rows(batch.trim()) == [windows[step] for step in steps if step in windows]

    @rule()
    def save_and_load(self):
        arrays = jxr.saving.to_arrays(self.buffer, self.state)
        self.state = jxr.saving.from_arrays(arrays, self.buffer, EXAMPLE)

    @invariant()
    def draws_are_the_true_windows(self):
        model, windows = self.model, self.model.windows()
        key = np.array([0, next(self.numbers)], np.uint32)
        contents, sample, distinct, (oldest, newest), size, ready, stats = jax.device_get(
            look(self.buffer, self.state, key)
        )
        assert rows(contents.trim()) == list(windows.values())
        assert contents.trim().priority.tolist() == [step.priority for step in windows]

        assert rows(oldest.trim()) == list(windows.values())[:3]
        assert rows(newest.trim()) == list(windows.values())[::-1][:3]

        weights = {s: s.priority if self.buffer.sampler is WEIGHTED else 1 for s in windows}
        chances = {s: weight / sum(weights.values()) for s, weight in weights.items() if weight}
        if by_uses := self.buffer.sampler == jxr.LeastUsed():
            uses = [step.uses for step in windows]
            chances = {step: 1 / uses.count(step.uses) for step in windows}
        assert sorted(s.name for s in self.check(distinct, windows, chances)) == [
            s.name for s in chances
        ]
        chances = {s: p for s, p in chances.items() if not by_uses or s.uses == min(uses)}
        assert len(self.check(sample, windows, chances)) == self.buffer.capacity * bool(chances)
        assert ready == bool(chances)

        assert size == sum(len(model.stored(env)) for env in range(ENVS))
        counts = {name: int(count) for name, count in vars(stats).items()}
        model.counts["displaced"] = model.counts["added"] - size
        assert counts == {name: model.counts[name] for name in counts}

    def check(self, batch, windows, chances):
        """The step that each valid row starts at, having checked the row against its window."""
        view, by_name = self.buffer.view, {step.name: step for step in chances}
        assert not any(field[~batch.valid].any() for field in jax.tree.leaves(batch.data))
        batch, steps = batch.trim(), []
        for row in rows(batch):
            step = by_name[np.ravel(row.action)[getattr(view, "burn_in", 0)]]
            true = windows[step]
            if isinstance(view, jxr.Hindsight) and row != true:
                goal = row.obs // AIMED
                assert goal in self.model.goals(step)
                obs, next_obs = true.obs + AIMED * goal, true.next_obs + AIMED * goal
                true = true._replace(obs=obs, next_obs=next_obs, reward=next_obs + true.reward)
            assert row == true
            steps.append(step)
        np.testing.assert_allclose(batch.probability, [chances[step] for step in steps], rtol=1e-5)
        return steps


@pytest.mark.parametrize("kind", slow_but(KINDS, "n-step-zeros-prioritized"))
def test_each_draw_is_a_true_window_and_each_true_window_can_be_drawn(kind):
    check(kind)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["n-step-zeros-prioritized", "final-prioritized"])
def test_exactly_the_true_windows_are_drawn_with_the_code_of_a_gpu(kind):
    with as_if_on("cuda"):
        check(kind)


@pytest.mark.slow
@pytest.mark.optimized
def test_exactly_the_true_windows_are_drawn_with_all_optimizations():
    check("n-step-zeros-prioritized")


LONG = {
    "long": (15, jxr.Sequences(4, burn_in=5), WEIGHTED),
    "long-period": (13, jxr.Sequences(5, period=2, burn_in=3), jxr.LeastUsed()),
    "long-across": (12, jxr.Sequences(3, burn_in=7, across_episodes=True), WEIGHTED),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", LONG)
def test_exactly_the_true_windows_are_drawn_where_an_add_revises_only_the_changed_steps(
    kind, monkeypatch
):
    monkeypatch.setattr("jaxreplay._index.step_rings._PROBES", 2)
    monkeypatch.setattr("jaxreplay._index.step_rings._FEW_STEPS", 0)
    monkeypatch.setattr("jaxreplay._buffers.trajectory_core._MIN_REVISION_BLOCK", 1)
    check(kind)


def test_many_long_windows_are_drawn_exactly_when_they_are_whole():
    envs, time, length, burn_in = 16, 400, 30, 70
    view, rng = jxr.Sequences(length, burn_in=burn_in), np.random.default_rng(0)
    buffer = jxr.TrajectoryBuffer(envs * 150, num_envs=envs, view=view, sampler=WEIGHTED)
    name, ends = np.arange(time * envs).reshape(time, envs), rng.random((time, envs)) < 0.02
    steps = jxr.Step(name, name, 0.0 * name, name + envs, ends, ends & False, name)

    def step(state, now):
        state = buffer.add(state, now)
        return state, (buffer.total_weight(state), buffer.size(state))

    _, (weights, sizes) = jax.lax.scan(step, buffer.init(EXAMPLE), steps)
    episode = np.cumsum(ends, axis=0) - ends
    for now in range(time):
        stored = whole = 0
        for own, over in zip(episode[: now + 1].T, ends[now], strict=True):
            t = np.arange(now + 1)
            oldest = t[now - t + 2 + own[-1] - own <= 150][0]  # Each episode has one more obs.
            start = np.searchsorted(own, own)
            begins = np.maximum(start, t - burn_in) >= oldest
            stored += now + 1 - oldest
            whole += np.sum(begins & (over | (own < own[-1]) | (t + length - 1 <= now)))
        assert (weights[now], sizes[now]) == (whole, stored)


def check(kind):
    length, view, sampler = (KINDS | LONG)[kind]
    buffer = jxr.TrajectoryBuffer(ENVS * length, num_envs=ENVS, view=view, sampler=sampler)
    check_machine(lambda: Windows(buffer))
