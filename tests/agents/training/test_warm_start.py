"""Going on from another run's policy, and making a policy of a run."""

import dataclasses
import shutil
from pathlib import Path

import chex
import flax.linen as nn
import gymnasium
import jax
import numpy as np
import pytest
from any_gymnasium import new_gymnasium
from commands import TINY, arrays_of, before_chunk, column, said, summary_of

import jaxreplay as jxr
from jaxreplay_agents import (
    BC,
    DQN,
    IQL,
    R2D2,
    SAC,
    TD3BC,
    Actor,
    GymnasiumTrainer,
    OfflineTrainer,
    OnlineTrainer,
    Policy,
    QNetwork,
    RecurrentQNetwork,
    load_policy,
    make_env,
)

pytestmark = pytest.mark.usefixtures("quick_compile", "in_scratch_folder")

KEY = jax.random.key(0)
ACTOR = Actor([-2], [2], hidden=(4,))
OBS = np.random.default_rng(0).normal(5, 3, (40, 3)).astype(np.float32)
LOG = jxr.datasets.Episodes.from_arrays(obs=OBS, action=np.sin(OBS[:, :1]), reward=OBS[:, 0])
BUFFER = jxr.uniform(64)


def offline_run(agent, key=KEY):
    trainer = OfflineTrainer(agent, BUFFER, steps=1)
    return trainer, trainer.init(key, LOG.fill(BUFFER))


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [(IQL, SAC), (BC, TD3BC), (SAC, IQL)])
def test_another_kind_of_agent_starts_with_the_same_actions_and_scaling(first, second):
    _, start = offline_run(first(ACTOR))
    online = OnlineTrainer(second(ACTOR), BUFFER, make_env("Pendulum-v1"), steps=16)
    run = online.init(jax.random.key(1), start)
    np.testing.assert_array_equal(ACTOR.apply(run.params, OBS), ACTOR.apply(start.params, OBS))
    scale = start.params["params"]["obs"]["scale"]
    np.testing.assert_array_equal(
        run.agent_state.critics.params["params"]["obs"]["scale"], [scale] * 2
    )
    jax.eval_shape(lambda: online.advance(run, 1))
    chex.assert_trees_all_equal(online.init(KEY, run).agent_state, run.agent_state)


def test_a_warm_start_from_another_network_names_the_layer_that_differs():
    _, start = offline_run(IQL(ACTOR))
    online = OnlineTrainer(SAC(Actor([-2], [2], (5,))), BUFFER, make_env("Pendulum-v1"), steps=16)
    with pytest.raises(
        ValueError, match=r"actions/kernel as \(4, 1\), but this agent's has \(5, 1"
    ):
        online.init(KEY, start)


def test_a_warm_dqn_keeps_the_scaling_of_its_policy():
    agent = DQN(QNetwork(2, (), standardize=True))
    untrained = agent.init(KEY, OBS)
    state = agent.warm_start(untrained, untrained.params)
    ones = np.ones(40, np.float32)
    data = jxr.Transition(OBS * 9, np.zeros(40, np.int32), ones, ones, OBS)
    state, *_ = jax.jit(DQN.learn)(agent, state, KEY, data, ones, 0.0)
    chex.assert_trees_all_equal(state.params["params"]["obs"], untrained.params["params"]["obs"])


@pytest.mark.parametrize("kind", [BC, IQL, SAC, TD3BC])
def test_the_policy_of_a_run_loads_again_and_acts_as_its_agent(kind):
    trainer, run = offline_run(kind(ACTOR))
    Policy.from_run(trainer, run).save("policy.npz")
    policy = load_policy("policy.npz")
    assert (policy.agent_name, policy.offline) == (kind.__name__.lower(), True)
    np.testing.assert_allclose(policy.act(OBS), trainer.agent.act(run.params, OBS), rtol=1e-6)


@pytest.mark.slow
def test_the_runs_of_a_vmap_become_the_seeds_of_a_policy_that_evaluates(capsys):
    agent = DQN(QNetwork(np.int64(2), hidden=(), atoms=3))
    trainer = OnlineTrainer(agent, BUFFER, make_env("CartPole-v0"), steps=16)
    runs = jax.vmap(trainer.init)(jax.random.split(KEY, 3))
    Policy.from_run(trainer, runs).save("policy.npz")
    policy = load_policy("policy.npz")
    assert (policy.agent_name, policy.obs_shape, policy.num_seeds) == ("rainbow", (4,), 3)
    chex.assert_trees_all_equal(policy.params, runs.params)
    assert "episodes of CartPole-v0" in said(capsys, "evaluate policy.npz --episodes 1")

    trainer, _ = offline_run(BC(ACTOR))
    runs = jax.vmap(trainer.init, (0, None))(jax.random.split(KEY, 2), LOG.fill(BUFFER))
    assert Policy.from_run(trainer, runs).obs_shape == (3,)


@pytest.mark.slow
@new_gymnasium
def test_a_recurrent_run_in_gymnasium_gives_a_policy():
    buffer = jxr.TrajectoryBuffer(64, num_envs=2, view=jxr.Sequences(2))
    trainer = GymnasiumTrainer(R2D2(RecurrentQNetwork(2, (), 2)), buffer, steps=8, num_envs=2)
    run = trainer.init(KEY, gymnasium.make_vec("CartPole-v1", 2, "sync"))
    Policy.from_run(trainer, run).save("policy.npz")
    policy = load_policy("policy.npz")
    assert (policy.agent_name, policy.obs_shape, policy.gymnasium) == ("r2d2", (4,), True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda policy: {"params": jax.tree.map(lambda x: x[0], policy.params)}, "axis of seeds"),
        (lambda policy: {"agent_name": "dqn"}, "network is not of the kind"),
        (lambda policy: {"agent_name": "td3bc"}, "log_std"),
        (lambda policy: {"agent_name": "ppo"}, "its agent is 'ppo'"),
        (lambda policy: {"obs_shape": (4,)}, "dense_0/kernel"),
        (lambda policy: {"network": nn.Dense(1)}, "cannot describe a Dense"),
    ],
)
def test_a_policy_that_would_load_as_damaged_is_not_saved(change, message):
    policy = Policy.from_run(*offline_run(SAC(ACTOR)))
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(policy, **change(policy)).save("policy.npz")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "does not name its environment"),
        ("--env CartPole-v1", "but CartPole-v1 has (4,) and 2 discrete actions"),
        ("--env Pendulum-v1 --set hidden=8", "--init decides the network, whose hidden is (4,)"),
    ],
)
def test_an_init_policy_that_does_not_fit_gets_a_one_line_error(capsys, flags, message):
    Policy.from_run(*offline_run(IQL(ACTOR))).save("policy.npz")
    (line,) = said(capsys, f"train --init policy.npz {flags}", 2).splitlines()
    assert message in line
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_run_from_a_policy_starts_at_its_return_and_resumes_without_it(capsys, monkeypatch):
    Path("start").mkdir()
    narrow = Actor([-1], [1.5], hidden=(4,))
    Policy.from_run(*offline_run(IQL(narrow)), env_name="Pendulum-v1").save("start")
    command = f"train --init start --steps 40 {TINY}"
    said(capsys, f"{command} --out unbroken")
    assert (summary_of("unbroken")["agent"], column("unbroken", "step")[0]) == ("sac", 0)
    assert load_policy("unbroken").network == narrow

    before_chunk(monkeypatch, 2)
    said(capsys, f"{command} --out out", 130)
    shutil.rmtree("start")
    said(capsys, "train --out out --resume")
    assert Path("out/metrics.csv").read_text() == Path("unbroken/metrics.csv").read_text()
    np.testing.assert_equal(arrays_of("out/policy.npz"), arrays_of("unbroken/policy.npz"))


@pytest.mark.slow
def test_sac_from_iql_on_the_real_log_starts_at_its_return_and_keeps_it(capsys, control_data):
    jax.config.update("jax_disable_most_optimizations", False)  # This one runs long.
    said(capsys, f"offline {control_data / 'pendulum.h5'} --agent iql --env Pendulum-v1 --out iql")
    said(capsys, "train --init iql --agent sac --out sac")
    curve = column("sac", "greedy_return")
    assert curve[0] == pytest.approx(summary_of("iql")["final_return"][0], abs=30)
    assert min(curve) > -400  # An untrained policy gets -1,200.
    assert np.median(curve[-5:]) > -170
