"""`train`, `offline` and `evaluate` from end to end, and how they refuse bad input."""

import csv
import re
import runpy
import shutil
import signal
import sys
from pathlib import Path

import jax
import matplotlib.image
import numpy as np
import pytest
from commands import summary_of

from jaxreplay_agents._training import driver
from jaxreplay_agents.cli import main

pytestmark = pytest.mark.usefixtures("quick_compile", "in_scratch_folder")

POLICY = Path(__file__).parents[1] / "formats" / "policy_format_1.npz"
FILES = {"policy.npz", "metrics.csv", "learning_curve.png", "summary.json"}


def evaluated(capsys, *args):
    capsys.readouterr()
    assert main(["evaluate", *map(str, args)]) == 0
    return [float(text) for text in re.findall(r"seed \d+: (\S+)", capsys.readouterr().out)]


def refusal(capsys, *args):
    assert main(list(map(str, args))) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("jaxreplay: error: ")
    return line


@pytest.mark.slow
def test_train_learns_and_writes_a_run_that_evaluate_reproduces(capsys):
    folder = Path("runs/CartPole-v1-2")
    Path("runs/CartPole-v1").mkdir(parents=True)
    command = "train --seeds 2 --steps 64000 --replay prioritized --n-step 3"
    assert main(command.split()) == 0
    assert "100%" in capsys.readouterr().err
    assert {file.name for file in folder.iterdir()} == FILES | {"checkpoint"}

    summary = summary_of(folder)
    assert (summary["steps"], summary["interrupted"]) == (64_000, False)
    assert min(summary["final_return"]) > 60  # Random play gets 22.
    assert evaluated(capsys, folder) == summary["final_return"]

    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    assert [(int(row["step"]), int(row["seed"])) for row in rows] == [
        (step, seed) for step in range(3200, 64_001, 3200) for seed in (0, 1)
    ]
    curve = [(float(row["greedy_return"]), int(row["step"])) for row in rows]
    best_returns, best_steps = zip(max(curve[0::2]), max(curve[1::2]), strict=True)
    assert summary["policy_step"] == list(best_steps)
    assert summary["final_return"] != list(best_returns)  # It comes from other episodes.
    assert rows[-2]["loss"] != rows[-1]["loss"]
    assert matplotlib.image.imread(folder / "learning_curve.png").std() > 0


@pytest.mark.slow
def test_offline_policy_far_outdoes_the_real_log_that_it_learned_from(capsys, control_data):
    jax.config.update("jax_disable_most_optimizations", False)  # This one runs long.
    log = str(control_data / "cartpole.h5")
    assert main(["offline", log, "--env", "CartPole-v0", "--out", "out"]) == 0
    assert "such as a truncated episode's last: 134." in capsys.readouterr().out
    assert summary_of("out")["final_return"][0] >= 195


def test_a_log_trains_without_an_environment(capsys, write_log):
    assert main(["offline", str(write_log()), "--steps", "40"]) == 0
    assert "the log's 2 discrete actions" in capsys.readouterr().out
    summary = summary_of("runs/log-offline")
    assert (summary["agent"], summary["env"], summary["final_return"]) == ("dqn", None, None)
    assert len(evaluated(capsys, "runs/log-offline", "--env", "CartPole-v1")) == 1


def test_a_run_replaces_only_an_earlier_run_and_a_failed_one_replaces_nothing(capsys, write_log):
    Path("out").mkdir()
    shutil.copy(POLICY, "out/policy.npz")
    Path("out/notes.txt").write_text("mine")
    command = ["offline", "log.h5", "--env", "CartPole-v1", "--steps", "40", "--out", "out"]

    write_log(rewards=[1e30] * 6)
    assert main(command) == 2
    assert "the loss overflowed" in capsys.readouterr().err.splitlines()[-1]
    assert Path("out/policy.npz").read_bytes() == POLICY.read_bytes()

    write_log()
    assert main(command) == 0
    assert "replace the earlier one" in capsys.readouterr().out
    assert {file.name for file in Path("out").iterdir()} == FILES | {"checkpoint", "notes.txt"}
    assert evaluated(capsys, "out") == summary_of("out")["final_return"]
    assert summary_of("out")["policy_step"] == [40]


@pytest.mark.slow
def test_ctrl_c_during_training_still_writes_the_policy(capsys, monkeypatch):
    advance, handler = driver._advance, signal.getsignal(signal.SIGINT)

    def interrupted(*args):
        signal.raise_signal(signal.SIGINT)  # In mid-chunk, when the run has been donated.
        return advance(*args)

    monkeypatch.setattr(driver, "_advance", interrupted)
    assert main(["train", "--env", "Pendulum-v1", "--steps", "2000000000", "--out", "out"]) == 130
    assert signal.getsignal(signal.SIGINT) is handler
    summary = summary_of("out")
    assert (summary["agent"], summary["steps"], summary["interrupted"]) == ("td3bc", 4000, True)
    assert "Interrupted after 4,000" in capsys.readouterr().out
    assert evaluated(capsys, "out") == [round(summary["final_return"][0], 2)]
    with np.load("out/policy.npz") as policy:
        assert policy["params/dense_0/bias"].any()  # Biases start at 0.


def test_python_m_exits_with_the_commands_status(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["jaxreplay", "evaluate", "."])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_module("jaxreplay_agents", run_name="__main__")


def test_evaluate_plays_each_seed_in_the_environment_asked_for(capsys):
    balanced, toppled = evaluated(capsys, POLICY, "--env", "CartPole-v0", "--episodes", 3)
    assert balanced == 200
    assert toppled < 15


def test_evaluate_refuses_an_environment_of_another_shape(capsys):
    pytest.importorskip("gymnax")
    assert "Acrobot-v1 has (6,) and 3" in refusal(capsys, "evaluate", POLICY, "--env", "Acrobot-v1")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "COMMAND"),
        ("train --seeds 0", "--seeds: '0' is not a whole number"),
        ("train --steps many", "--steps: 'many' is not a whole number"),
        ("train --seed -1", "--seed: '-1' is not a whole number from 0"),
        ("train --step 3", "unrecognized arguments: --step"),
        ("train --n-step 1001", "--n-step: '1001' is not a whole number from 1 to 1000"),
        ("train --devices 3", "--devices is 3, but must divide the 16 environments"),
        ("train --devices 5", "--devices is 5, but JAX finds 4"),
        ("train --checkpoint-every soon", "'soon' is not a number of seconds"),
        ("inspect text", "text: this is not an HDF5"),
        ("train --replay newest", "invalid choice"),
        ("train --env CartPole-v9", "CartPole-v1"),
        ("train --out text", "text is a file"),
        ("train --out text/below", "cannot write to text/below"),
        ("offline --env CartPole-v1", "FILE"),
        ("offline absent.h5 --env CartPole-v1", "absent.h5: no such file"),
        ("offline . --env CartPole-v1", "folder"),
        ("offline text --env CartPole-v1", "text: "),
        ("recommend top text", "text"),
        ("evaluate .", "policy.npz does not exist"),
        ("evaluate text", "not a jaxreplay policy"),
    ],
)
def test_a_bad_command_line_gets_a_one_line_error_and_leaves_no_files(capsys, command, message):
    Path("text").write_text("mine")
    assert message in refusal(capsys, *command.split())
    assert list(Path().iterdir()) == [Path("text")]


@pytest.mark.parametrize("name", sorted(FILES))
def test_out_never_overwrites_a_file_that_no_run_wrote(capsys, name):
    Path(name).write_text("mine")
    assert f"{name} exists" in refusal(capsys, "train", "--out", ".")
    assert Path(name).read_text() == "mine"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": np.zeros((6, 3))}, "shape (3,), but CartPole-v1 gives (4,)"),
        ({"actions": [2] * 6}, "action 2, but CartPole-v1 takes 0 to 1"),
        ({"actions": [0.5] * 6}, "continuous, but CartPole-v1 has 2 discrete actions"),
    ],
)
def test_a_log_from_another_environment_is_refused(capsys, write_log, changes, message):
    assert message in refusal(capsys, "offline", write_log(**changes), "--env", "CartPole-v1")
