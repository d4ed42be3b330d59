"""`convert`, `inspect` and `offline` on logs with no rewards, named fields, or from a robot."""

import json
import os
from pathlib import Path

import h5py
import minari
import numpy as np
import pytest
import yaml
from helpers import bits

from jaxreplay import datasets
from jaxreplay_agents import load_policy, robot
from jaxreplay_agents.cli import main

pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder_with_logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("log.csv").write_text("run,x,v,push\na,0.5,1,0\na,1.5,2,1\na,2.5,3,1\nb,7,8,0\nb,9,9,1\n")
    record = {"latest_scan": [2.0] * 20, "cos": 1, "sin": 0, "collision": False, "goal": False}
    records = {i: record | {"distance": 9 - i, "action": [0.75, -0.5]} for i in range(1, 6)}
    Path("robot.yml").write_text(yaml.safe_dump(records))


FIELDS = "--fields x,v action=push episode=run"
WARNING = "jaxreplay: warning: log.csv: it has no rewards, so each is 0.\n"


def run(capsys, command, status=0):
    assert main(command.split()) == status
    return capsys.readouterr()


def test_convert_keeps_a_column_of_text(capsys):
    run(capsys, f"convert log.csv out {FIELDS} extras=run")
    with pytest.warns(RuntimeWarning, match="no rewards"):
        assert datasets.load("out").texts == {"run": ["a", "b"]}
    assert json.loads(run(capsys, "inspect out --json").out)["texts"] == {"run": 2}


def test_convert_writes_what_inspect_describes_alike_and_minari_opens(capsys):
    out, err = run(capsys, f"convert log.csv out {FIELDS}")
    assert (out, err) == ("Wrote 2 episodes, 3 transitions to out\n", WARNING)
    assert minari.MinariDataset("out/data")[0].observations.tolist() == [
        [0.5, 1],
        [1.5, 2],
        [2.5, 3],
    ]
    facts = json.loads(run(capsys, f"inspect log.csv --json {FIELDS}").out)
    assert (facts["steps"], facts["has_rewards"]) == (5, False)
    assert json.loads(run(capsys, "inspect out --json").out) == facts
    assert "has_rewards             no\n" in run(capsys, "inspect out").out


def test_inspect_and_convert_keep_last_rows_and_resize_images_on_request(capsys):
    frames = np.zeros((4, 24, 32, 3), np.uint8)
    np.savez("log.npz", obs=frames, action=[0, 1, 0, 1], reward=[1] * 4, timeouts=[0, 1, 0, 1])
    flags = "--keep-last-row --image-size 12 16"
    facts = json.loads(run(capsys, f"inspect log.npz --json {flags}").out)
    assert (facts["transitions"], facts["fields"]["obs"]) == (4, "uint8[12, 16, 3]")
    run(capsys, f"convert log.npz copy {flags}")
    assert datasets.load("copy").summary() == facts


@pytest.mark.slow
def test_a_resumed_run_reads_its_log_with_the_flags_that_it_began_with(capsys):
    frames = np.zeros((4, 24, 32, 3), np.uint8)
    np.savez("log.npz", obs=frames, action=[0, 1, 0, 1], reward=[1] * 4, timeouts=[0, 1, 0, 1])
    run(capsys, "offline log.npz --agent bc --steps 1 --out out --keep-last-row --image-size 12 16")
    assert "4 transitions" in run(capsys, "offline --resume --out out --steps 2").out
    assert load_policy("out").act(np.zeros((12, 16, 3), np.uint8)).shape == ()


def test_convert_writes_a_robot_s_commands_in_its_own_units(capsys):
    run(capsys, "convert robot.yml out")
    steps = robot.load("robot.yml").steps._replace(action=np.float32([[0.75, -0.5]] * 4))
    assert bits(datasets.load("out").steps) == bits(steps)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("convert log.csv out", "log.csv: it lacks observations, actions, terminals. It has run"),
        (f"convert log.csv absent.csv out {FIELDS}", "absent.csv: no such file"),
        (f"convert log.csv robot.yml {FIELDS}", "robot.yml exists"),
        ("convert robot.yml log.csv/out", "log.csv/out"),
        ("convert robot.yml out --fields x", "takes no --fields"),
        ("convert robot.yml out --keep-last-row", "takes no --keep-last-row"),
        ("convert robot.yml out --image-size 8 8", "takes no --image-size"),
        ("inspect log.csv --fields y action=push", "log.csv: it has no field 'y'"),
        ("inspect log.csv --fields state=x", "the roles are obs, action"),
        (f"offline log.csv --agent dqn {FIELDS}", "log.csv has no rewards, which dqn needs"),
        ("offline robot.yml --env Pendulum-v1", "Pass as --low and --high"),
        ("offline robot.yml --high 0.5 1", "action[0] is 0.75, but the robot takes at most"),
        (f"offline log.csv --low 0 {FIELDS}", "limits of a robot's log, and this is none"),
    ],
    ids=range(13),
)
def test_a_bad_log_command_gets_a_one_line_error_and_writes_nothing(capsys, command, message):
    (line,) = run(capsys, command, 2).err.removeprefix(WARNING).splitlines()
    assert message in line
    assert sorted(os.listdir()) == ["log.csv", "robot.yml"]


@pytest.mark.slow
@pytest.mark.parametrize("discrete", [False, True])
def test_a_rule_is_cloned_from_dict_observations_without_rewards(capsys, discrete):
    def observe(rows):
        return {"goal": rng.uniform(-1, 1, (rows, 2)), "arm": {"at": rng.uniform(999, 1001, rows)}}

    def rule(obs):
        gap = obs["goal"][:, 0] - (obs["arm"]["at"] - 1000)
        return np.digitize(gap, [-0.5, 0.5]) if discrete else np.stack([gap, -gap], axis=1)

    rng = np.random.default_rng(0)
    with h5py.File("demos.hdf5", "w") as file:
        for i in range(10):
            obs = observe(200)
            columns = {
                "obs/goal": obs["goal"],
                "obs/arm/at": obs["arm"]["at"],
                "actions": rule(obs),
            }
            file.create_group(f"data/demo_{i}").update(columns)
    assert "no rewards" in run(capsys, "offline demos.hdf5 --steps 1000 --out out").out
    policy, fresh = load_policy("out"), observe(500)
    assert policy.agent_name == "bc"
    # The best constant action misses by 0.56 if discrete, and by 0.67 if not.
    assert np.abs(policy.act(fresh) - rule(fresh)).mean() < 0.05


@pytest.mark.slow
def test_a_policy_from_a_robot_s_log_commands_in_the_robot_s_units(capsys):
    run(capsys, "offline robot.yml --agent bc --steps 400 --out out")
    commands = load_policy("out").command(robot.load("robot.yml").steps.obs)
    np.testing.assert_allclose(commands, [[0.75, -0.5]] * 4, atol=0.02)


@pytest.mark.slow
def test_an_action_of_several_fields_is_learned_as_one_vector(capsys):
    action = {"move": np.tile([2.0, 3.0], (4, 1)), "grip": np.ones(4)}
    datasets.Episodes.from_arrays(obs=np.eye(4), action=action, reward=np.ones(4)).save("log")
    assert "side by side: grip, move." in run(capsys, "offline log --steps 1 --out out").out
    assert load_policy("out").act(np.zeros(4)).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("flags", "limits"),
    [("", ((0.25, -0.5), (0.5, 0.5))), ("--low 0 -1 --high 1 2", ((0, -1), (1, 2)))],
)
def test_a_robot_s_policy_has_the_limits_of_its_log_unless_given_others(capsys, flags, limits):
    records = yaml.safe_load(Path("robot.yml").read_text())
    for step, record in records.items():
        record["action"] = [0.5, 0.5] if step % 2 else [0.25, -0.5]
    Path("robot.yml").write_text(yaml.safe_dump(records))
    run(capsys, f"offline robot.yml --agent bc --steps 1 --set hidden= --out out {flags}")
    policy = load_policy("out")
    assert policy.limits == limits
    far = np.random.default_rng(0).normal(0, 1e6, (50, 25))
    np.testing.assert_allclose(np.quantile(policy.command(far), [0, 1], axis=0), limits)
