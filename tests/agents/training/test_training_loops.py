"""The compiled online and offline loops, in environments whose true values are known."""

import dataclasses
import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from any_jax import since

import jaxreplay as jxr
from jaxreplay.testing import assert_in_place
from jaxreplay_agents import DQN, IQL, Actor, OfflineTrainer, OnlineTrainer, make_env
from jaxreplay_agents._learners.train_state import TrainState

pytestmark = pytest.mark.usefixtures("quick_compile")

KEY = jax.random.key(0)
TABLE = nn.Dense(2, use_bias=False, kernel_init=nn.initializers.zeros)
STATES = np.eye(2, dtype=np.float32)


@dataclasses.dataclass(frozen=True)
class Probe:
    """Two states, in which action 0 leads to the second and action 1 terminates.

    Staying in the second state is always truncated. Its value is 1 / (1 - gamma) only for a
    learner that bootstraps then, and from the true last observation.
    """

    num_actions = 2
    max_steps = 2

    def reset(self, key):
        return jnp.int32(0), jnp.asarray(STATES[0])

    def step(self, state, key, action):
        reward = jnp.array([[0.0, -1.0], [1.0, 0.5]])[state, action]
        return jnp.int32(1), jnp.asarray(STATES[1]), reward, action == 1


def true_values(gamma):
    return [[gamma / (1 - gamma), -1], [1 / (1 - gamma), 0.5]]


def table(run):
    return np.asarray(run.params["params"]["kernel"])


def probe_trainer(buffer, learning_rate=0.05, gamma=0.5, **settings):
    agent = DQN(TABLE, learning_rate=learning_rate, gamma=gamma, target_rate=0.2)
    sizes = {"steps": 4000, "num_envs": 4, "batch_size": 16, "warmup_steps": 40}
    return OnlineTrainer(agent, buffer, Probe(), **sizes, **settings)


BASE = {"seed": 0, "learning_rate": 0.05, "gamma": 0.5, "alpha": 0.6, "beta": 0.4, "share": 0.5}
CHANGES = {
    "base": {},
    "again": {},
    "seed": {"seed": 1},
    "gamma": {"gamma": 0.75},
    "frozen": {"learning_rate": 0.0, "share": 1.0},
    "alpha": {"alpha": 0.2},
    "beta": {"beta": 1.0},
}


@functools.cache  # A fixture of the module would be made before `quick_compile` begins.
def swept():
    """The `(run, metrics)` of each of CHANGES, all from one vmapped program."""

    def train(seed, learning_rate, gamma, alpha, beta, share):
        buffer = jxr.prioritized(4000, alpha=alpha)
        trainer = probe_trainer(
            buffer, learning_rate, gamma, beta=beta, final_epsilon=0.2, exploration_share=share
        )
        return trainer.advance(trainer.init(jax.random.key(seed)), trainer.iterations)

    columns = {name: np.array([(BASE | c)[name] for c in CHANGES.values()]) for name in BASE}
    run, metrics = jax.jit(jax.vmap(train))(**columns)
    results = jax.device_get((run._replace(key=None), metrics))
    return {name: jax.tree.map(lambda x, i=i: x[i], results) for i, name in enumerate(CHANGES)}


@pytest.mark.parametrize("name", ["base", "seed", "gamma", "alpha", "beta"])
def test_values_reach_the_truth_across_truncation_and_termination(name):
    gamma = (BASE | CHANGES[name])["gamma"]
    np.testing.assert_allclose(table(swept()[name][0]), true_values(gamma), atol=0.02)


def test_each_vmapped_seed_and_rate_acts_on_its_own_run():
    losses = {name: metrics.loss for name, (_, metrics) in swept().items()}
    same = {name for name, loss in losses.items() if np.array_equal(loss, losses["base"])}
    assert same == {"base", "again"}
    assert not table(swept()["frozen"][0]).any()


def test_priorities_become_the_td_errors():
    # With all values frozen at 0, a step's error is its reward. A step not yet drawn has 1.
    stored = jxr.prioritized(4000).contents(swept()["frozen"][0].buffer_state)
    updated = np.asarray(stored.priority != 1)
    assert updated.sum() > 1000
    np.testing.assert_array_equal(stored.priority[updated], abs(stored.data.reward)[updated])


def test_the_share_of_random_actions_follows_the_epsilon_schedule():
    # Frozen values always pick action 0, so action 1 comes with probability epsilon / 2.
    stored = jxr.prioritized(4000).contents(swept()["frozen"][0].buffer_state)
    by_quarter = np.reshape(stored.data.action, (4, -1)).mean(axis=1)
    np.testing.assert_allclose(by_quarter, np.array([0.9, 0.7, 0.5, 0.3]) / 2, atol=0.06)


def test_metrics_agree_with_the_stored_steps():
    run, metrics = swept()["base"]
    steps = jxr.prioritized(4000).contents(run.buffer_state).data
    assert metrics.episodes.sum() == (steps.terminated | steps.truncated).sum()
    assert metrics.total_return.sum() == steps.reward.sum() - run.episodes.total.sum()


def test_updates_begin_after_the_warm_up():
    run, metrics = swept()["base"]
    assert metrics.learned.tolist() == [False] * 9 + [True] * 991
    assert run.agent_state.optimizer.count == 991


@functools.cache
def viewed():
    buffer = jxr.TrajectoryBuffer(400, num_envs=4, view=jxr.NStep(gamma=0.75))
    trainer = probe_trainer(buffer, gamma=0.75, final_epsilon=0.5)
    run, _ = trainer.advance(trainer.init(KEY), trainer.iterations)
    return trainer, run


def test_the_online_loop_learns_from_transitions_with_their_discount():
    np.testing.assert_allclose(table(viewed()[1]), true_values(0.75), atol=0.02)


def test_donated_chunks_end_exactly_where_one_call_does():
    trainer, whole = viewed()
    # The trainer is an argument: as constants its leaves would be folded, and round otherwise.
    advance = jax.jit(OnlineTrainer.advance, static_argnums=2, donate_argnums=1)
    run = trainer.init(KEY)
    for _ in range(8):
        run, _ = advance(trainer, run, 125)
    assert run.key == whole.key
    chex.assert_trees_all_equal(run._replace(key=None), whole._replace(key=None))


def test_a_run_goes_on_from_the_agent_and_the_buffer_of_another():
    trainer, earlier = viewed()
    run = trainer.init(jax.random.key(1), earlier._replace(episodes=None))
    np.testing.assert_array_equal(table(run), table(earlier))
    run, _ = trainer.advance(run, trainer.iterations)
    assert run.iteration == 1000
    assert run.agent_state.optimizer.count == 2 * 991
    assert int(trainer.buffer.stats(run.buffer_state).added) == 2 * 4000


def test_the_online_loop_learns_on_two_devices():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    trainer = probe_trainer(jxr.Sharded(jxr.uniform(200), mesh, "data"), final_epsilon=0.5)
    run, _ = trainer.advance(trainer.init(KEY), trainer.iterations)
    np.testing.assert_allclose(table(run), true_values(0.5), atol=0.02)
    assert run.episodes.obs.sharding.shard_shape((4, 2)) == (2, 2)


@since(0, 9)
def test_a_mesh_with_explicit_axes_is_refused():
    with pytest.raises(ValueError, match="a mesh with automatic axes"):
        probe_trainer(jxr.Sharded(jxr.uniform(200), jax.make_mesh((2,), ("data",)), "data"))


def test_fine_tuning_on_a_mix_learns_from_both_buffers_and_keeps_the_log():
    # The log has only the second state's steps, and episodes of one step show only the first's.
    at = STATES[[1, 1]]
    log = jxr.Step(at, np.arange(2), np.array([1, 0.5]), at, np.arange(2) == 1, np.zeros(2, bool))
    shown = jxr.uniform(2)
    trainer = probe_trainer(jxr.Mixed([jxr.uniform(200), shown]), final_epsilon=0.5)
    trainer = dataclasses.replace(trainer, env=type("Short", (Probe,), {"max_steps": 1})())
    filled = shown.add(shown.init(jax.tree.map(lambda rows: rows[0], log)), log)
    start = OfflineTrainer(trainer.agent, shown, steps=1).init(KEY, filled)
    run, _ = trainer.advance(trainer.init(KEY, start), trainer.iterations)
    np.testing.assert_allclose(table(run), true_values(0.5), atol=0.02)
    assert int(shown.stats(run.buffer_state[1]).added) == 2


def test_a_mix_refuses_to_start_from_a_run_without_a_buffer():
    start = probe_trainer(jxr.uniform(8)).init(KEY)._replace(buffer_state=None)
    trainer = probe_trainer(jxr.Mixed([jxr.uniform(8), jxr.uniform(8)]))
    with pytest.raises(ValueError, match="A Mixed needs a run to start from, whose buffer"):
        trainer.init(KEY, start)


@jax.tree_util.register_static
class Steady:
    """Always pushes with a torque of 1."""

    def init(self, key, obs):
        return TrainState(None, None, None)

    def act(self, params, obs):
        return jnp.ones((len(obs), 1))

    def learn(self, state, key, data, weights, progress):
        return state, jnp.float32(0), weights


def test_continuous_actions_get_noise_in_half_ranges_and_stay_in_bounds():
    buffer, env = jxr.uniform(4000), make_env("Pendulum-v1")
    trainer = OnlineTrainer(Steady(), buffer, env, steps=4000, epsilon=2.0, exploration_share=0.5)
    run, _ = trainer.advance(trainer.init(KEY), trainer.iterations)
    early, late = np.reshape(buffer.contents(run.buffer_state).data.action, (2, -1))
    assert (early.min(), early.max()) == (-2, 2)
    np.testing.assert_allclose([late.mean(), late.std()], [1, 0.1 * 2], atol=0.02)


def test_an_agent_with_the_wrong_kind_of_actions_is_refused():
    trainer = OnlineTrainer(Steady(), jxr.uniform(16), Probe(), steps=16)
    with pytest.raises(ValueError, match=r"shape \(1,\), but env has 2 discrete actions"):
        jax.eval_shape(lambda: trainer.advance(trainer.init(KEY), 1))


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("vmapped", [False, True])
def test_the_training_loop_never_copies_the_store(vmapped):
    trainer = probe_trainer(jxr.prioritized(50_000))
    run = trainer.init(KEY)

    def advance(run):
        return trainer.advance(run, 10)[0]

    if vmapped:
        advance, run = jax.vmap(advance), jax.tree.map(lambda x: jnp.stack([x, x]), run)
    assert_in_place(advance, run)


def test_an_epsilon_above_one_is_refused_for_discrete_actions():
    with pytest.raises(ValueError, match="epsilon is 5, but as a chance"):
        OnlineTrainer(DQN(TABLE), jxr.uniform(8), Probe(), steps=10, epsilon=5)


def test_a_size_below_one_is_refused_by_name():
    with pytest.raises(ValueError, match="num_envs is 0"):
        OnlineTrainer(DQN(TABLE), jxr.uniform(8), Probe(), steps=10, num_envs=0)


def test_a_trajectory_buffer_that_does_not_fit_the_loop_is_refused():
    with pytest.raises(ValueError, match="num_envs is 4, but the buffer's is 1"):
        probe_trainer(jxr.TrajectoryBuffer(400))
    with pytest.raises(ValueError, match="acts on one observation"):
        probe_trainer(jxr.TrajectoryBuffer(400, num_envs=4, view=jxr.NStep(history=2)))


def train_offline(steps, cql_weight=0.0, mask=True):
    agent = DQN(TABLE, learning_rate=0.05, gamma=0.5, target_rate=0.2, cql_weight=cql_weight)
    buffer = jxr.prioritized(4)
    state = buffer.init(jax.tree.map(lambda rows: rows[0], steps))
    trainer = OfflineTrainer(agent, buffer, steps=1000, batch_size=16)
    return trainer.advance(trainer.init(KEY, buffer.add(state, steps, mask=mask)), 1000)


def logged(states, actions, rewards, terminated):
    terminated = np.array(terminated)
    column = functools.partial(np.array, dtype=np.float32)
    next_obs = STATES[[1] * 4]
    return jxr.Step(
        STATES[states], np.int32(actions), column(rewards), next_obs, terminated, ~terminated
    )


EVERY_STEP = logged([0, 0, 1, 1], [0, 1, 0, 1], [0, -1, 1, 0.5], [False, True, False, True])


def test_offline_values_reach_the_truth_on_a_log_of_every_step():
    run, _ = train_offline(EVERY_STEP)
    np.testing.assert_allclose(table(run), true_values(0.5), atol=0.02)


def test_conservative_penalty_keeps_the_policy_off_an_action_that_the_log_never_took():
    losing = logged([0] * 4, [0] * 4, [-1] * 4, [True] * 4)
    assert table(train_offline(losing)[0])[0].argmax() == 1
    assert table(train_offline(losing, cql_weight=1.0)[0])[0].argmax() == 0


@pytest.mark.parametrize(
    "buffer",
    [
        jxr.fifo(8),
        jxr.versioned(8, 2),
        jxr.Buffer(8, sampler=jxr.Highest()),
        jxr.TrajectoryBuffer(400, num_envs=4, view=jxr.NStep(gamma=0.5), sampler=jxr.Oldest()),
    ],
)
def test_a_buffer_that_would_give_one_batch_for_ever_is_refused(buffer):
    with pytest.raises(ValueError, match="every update would get the same batch"):
        probe_trainer(buffer)
    with pytest.raises(ValueError, match=r"same batch.* sampler=jxr.Uniform\(\)"):
        OfflineTrainer(DQN(TABLE), buffer, steps=1)


def test_the_newest_steps_are_a_fixed_batch_only_offline():
    buffer = jxr.Buffer(8, sampler=jxr.Newest())
    assert probe_trainer(buffer).buffer is buffer
    with pytest.raises(ValueError, match="the same batch"):
        OfflineTrainer(DQN(TABLE), buffer, steps=1)


SCORES = [4.0, 3.0, 2.0, 5.0]


def scored(buffer):
    empty = buffer.init(jax.tree.map(lambda rows: rows[0], EVERY_STEP))
    return buffer.add(empty, EVERY_STEP, priority=SCORES)


@pytest.mark.slow
@pytest.mark.parametrize(
    "buffer", [jxr.roulette(4), jxr.top_k(4), jxr.Buffer(4, sampler=jxr.Softmax(1.0))]
)
def test_training_leaves_the_users_scores_alone(buffer):
    trainer = OfflineTrainer(DQN(TABLE), buffer, steps=5)
    run, _ = trainer.advance(trainer.init(KEY, scored(buffer)), 5)
    assert table(run).all()
    assert buffer.contents(run.buffer_state).priority.tolist() == SCORES


def test_in_a_mix_only_the_prioritized_buffer_takes_td_errors():
    live, log = jxr.prioritized(200), jxr.roulette(4)
    trainer = probe_trainer(jxr.Mixed([live, log]), learning_rate=0.0)
    start = OfflineTrainer(trainer.agent, log, steps=1).init(KEY, scored(log))
    run, _ = trainer.advance(trainer.init(KEY, start), 50)
    assert log.contents(run.buffer_state[1]).priority.tolist() == SCORES
    # With all values frozen at 0, a step's error is its reward. A step not yet drawn has 1.
    assert set(live.contents(run.buffer_state[0]).priority.tolist()) == {0, 0.5, 1}


def viewing(gamma):
    return jxr.TrajectoryBuffer(400, num_envs=4, view=jxr.NStep(3, gamma=gamma))


@pytest.mark.parametrize(("agents", "views"), [(0.5, 0.99), (0.99, 0.5), (jnp.float32(0.5), 0.75)])
def test_a_gamma_that_the_view_would_override_is_refused(agents, views):
    message = f"the agent has gamma {agents}, but the buffer's view has {views}"
    with pytest.raises(ValueError, match=message):
        probe_trainer(viewing(views), gamma=agents)
    with pytest.raises(ValueError, match=message):
        OfflineTrainer(IQL(Actor([0], [1]), gamma=agents), viewing(views), steps=1)


def test_a_sweep_of_gamma_must_reach_the_view_and_a_mix_must_agree():
    gammas = jnp.array([0.5, 0.75])
    with pytest.raises(ValueError, match=r"(?s)the agent has gamma .* view has 0\.99"):
        jax.vmap(lambda gamma: probe_trainer(viewing(0.99), gamma=gamma).beta)(gammas)
    trainers = jax.vmap(lambda gamma: probe_trainer(viewing(gamma), gamma=gamma))(gammas)
    assert trainers.buffer.view.gamma.tolist() == [0.5, 0.75]
    with pytest.raises(ValueError, match=r"view 1 has gamma 0\.5, but view 2 has 0\.75"):
        OfflineTrainer(DQN(TABLE), jxr.Mixed([viewing(0.5), viewing(0.75)]), steps=1)


def test_an_agent_with_no_gamma_set_takes_the_views_wherever_the_trainer_goes():
    trainer = OfflineTrainer(DQN(TABLE), viewing(0.5), steps=1)
    for moved in (jax.device_put(trainer), jax.jit(lambda same: same)(trainer)):
        assert moved.buffer.view.gamma == 0.5


def test_an_empty_buffer_makes_no_update():
    run, metrics = train_offline(EVERY_STEP, mask=False)
    assert not metrics.learned.any()
    assert run.agent_state.optimizer.count == 0
