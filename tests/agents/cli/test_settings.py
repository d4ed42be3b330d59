"""`--set`, and the defaults that depend on a log."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay_agents import load_policy
from jaxreplay_agents._base.actions import Bounds, Choices
from jaxreplay_agents._cli import migration
from jaxreplay_agents._cli.record import Record
from jaxreplay_agents._cli.settings import parse, settings_of, with_settings
from jaxreplay_agents._learners.registry import AGENTS
from jaxreplay_agents._learners.td3bc import action_coverage
from jaxreplay_agents.cli import main

pytestmark = pytest.mark.usefixtures("quick_compile", "in_scratch_folder")


def test_settings_reach_the_run_are_recorded_and_bind_a_resumed_one(capsys, write_log):
    command = ["offline", str(write_log()), "--out", "out"]
    changes = ["--set", "hidden=3", "--set", "learning_rate=0", "--set", "steps=2e1"]
    assert main([*command, *changes]) == 0
    summary = json.loads(Path("out/summary.json").read_text())
    assert summary["steps"] == 20
    assert summary["settings"].items() >= {"learning_rate": 0, "gamma": 0.99}.items()
    assert summary["settings"]["hidden"] == [3]
    assert load_policy("out").params["params"]["dense_0"]["bias"].tolist() == [[0, 0, 0]]
    assert main([*command, *changes, "--resume", "--set", "gamma=0.5"]) == 2
    assert "had gamma 0.99, and this one has 0.5" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "command"), [(name, each) for name, spec in AGENTS.items() for each in spec.recipes]
)
def test_every_setting_of_every_agent_can_be_given_to_set(name, command):
    actions = Choices(2) if AGENTS[name].takes(Choices) else Bounds.of([0], [1])
    recipe, online = AGENTS[name].recipes[command]((4,), actions), command != "offline"
    defaults = settings_of(recipe, online=online)

    def other(value):
        if isinstance(value, bool | None):
            return not value
        if isinstance(value, str):
            return "uniform" if value == "prioritized" else "prioritized"
        return (*value, 7) if isinstance(value, tuple) else value + 1 if type(value) is int else 0.3

    wanted = {key: other(value) for key, value in defaults.items()}
    changes = parse([f"{key}={value}" for key, value in wanted.items()], {}, defaults)
    assert settings_of(with_settings(recipe, changes), online=online) == wanted


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set lerning_rate=1", "Did you mean learning_rate? This run has: alpha, atoms, batch_s"),
        ("--set burn_in=1", "there is no setting 'burn_in'"),
        ("--set gamma", "takes name=value"),
        ("--set gamma=2", "gamma is '2', but must be a number from 0 to 1"),
        ("--set epsilon=5", "epsilon is '5', but must be a number from 0 to 1"),
        ("--set final_epsilon=5", "from 0 to 1"),
        ("--env Pendulum-v1 --agent sac --set target_entropy=1", "must be a number up to 0.69"),
        ("--env Pendulum-v1 --set anchor_weight=1", "Add --init"),
        ("--set learning_rate=nan", "must be a number from 0 up"),
        ("--set batch_size=1.5", "must be a whole number from 1"),
        ("--set hidden=8,x", "each of hidden is 'x'"),
        ("--set double=maybe", "must be true or false"),
        ("--set steps=5 --steps 6", "steps is given twice"),
        ("--set alpha=1", "Add --replay prioritized"),
        ("--set channels=4", "convolutions need three axes"),
        ("--set batch_size=3 --devices 2", "must divide the 3 rows of a batch"),
        ("--agent rainbow --set min_value=200", "must be below max_value"),
        ("--agent sac", "2 discrete actions, so --agent must be dqn or rainbow or r2d2"),
        ("--env FrozenLake-v1 --storage host --devices 2", "--devices needs an environment in JAX"),
    ],
)
def test_a_wrong_setting_gets_a_one_line_error(capsys, flags, message):
    assert main(["train", *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_random_log_of_dicts_is_not_imitated(capsys):
    with h5py.File("log.h5", "w") as file:
        file["observations/place"], file["observations/speed"] = RANDOM[0], RANDOM[2, :, 0]
        file["actions"], file["rewards"], file["terminals"] = RANDOM[1], *np.ones((2, 4000))
    assert main(["offline", "log.h5", "--steps", "2", "--out", "out"]) == 0
    assert json.loads(Path("out/summary.json").read_text())["settings"]["bc_weight"] < 0.05
    assert "For this log, bc_weight is 0.0" in capsys.readouterr().out
    assert load_policy("out").obs_shape == {"place": (2,), "speed": ()}


def test_a_run_of_the_first_release_resumes_with_that_releases_defaults():
    flags, recipe = {"the command": "offline", "--steps": 9}, AGENTS["td3bc"].recipes["offline"]
    record = Record(arguments={}, flags=flags, settings={}, version=1)
    settings = migration.with_all_settings(
        record, recipe, (84, 84, 3), Bounds.of([0], [1])
    ).settings
    then = {"bc_weight": 0.4, "hidden": [64, 64], "channels": [], "learning_rate": 3e-3, "steps": 9}
    assert settings.items() >= then.items()


RANDOM = np.random.default_rng(0).uniform(-1, 1, (3, 4000, 2))


@pytest.mark.parametrize(
    ("action", "coverage"),
    [
        pytest.param(RANDOM[1], 1, id="random"),
        pytest.param(RANDOM[1] / 2, 0.25, id="random over half the range"),
        pytest.param(RANDOM[0], 0, id="a wide but deterministic policy"),
        pytest.param(np.sort(RANDOM[1], axis=0), 0, id="a slow drift that states do not show"),
        pytest.param(RANDOM[1] * [[1, 0]], 0, id="one part never varies"),
    ],
)
def test_coverage_is_the_variance_of_actions_in_like_states(action, coverage):
    steps = jxr.Step(RANDOM[0], action, None, None, None, None)
    assert action_coverage(steps, Bounds.of([-1, -1], [1, 1])) == pytest.approx(coverage, abs=0.06)
