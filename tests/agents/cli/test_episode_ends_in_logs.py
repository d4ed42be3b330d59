"""What the commands conclude about a log's ends and rewards, and that they say so."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from commands import said
from step_tables import digits, numbered, write

pytestmark = pytest.mark.usefixtures("quick_compile", "in_scratch_folder")

SMALL = "--steps 1 --set hidden=4 --out out"
ONLINE = "--steps 8 --set hidden=4 --set curve_episodes=1 --out out"


def cartpole_log(**columns):
    rows = len(digits(next(iter(columns.values()))))
    obs = np.random.default_rng(0).normal(size=(rows, 4))
    write({"obs": obs, "action": np.arange(rows) % 2, "reward": np.ones(rows)} | columns)


def transitions():
    return json.loads(Path("out/summary.json").read_text())["log"]["transitions"]


def test_inspect_says_what_it_concluded_about_a_logs_episode_ends(capsys):
    cartpole_log(done="001 01 001")
    facts = json.loads(said(capsys, "inspect log.npz --json"))
    (note,) = facts["notes"]
    assert facts["terminated"] == 1
    assert "1 as terminated and 2 as truncated" in note
    assert note in said(capsys, "inspect log.npz")
    assert note in said(capsys, "convert log.npz copy-v0")


def test_a_log_of_many_files_prints_only_its_first_notes(capsys):
    files = " ".join(str(write(numbered(done="001"), f"{i}.npz")) for i in range(12))
    output = said(capsys, f"convert {files} copy-v0")
    assert output.count("12 share the greatest length") == 10
    assert "There are 12 notes" in output


@pytest.mark.parametrize(
    "command",
    [
        f"offline log.npz --env CartPole-v0 {SMALL}",
        pytest.param(
            f"train --offline-data log.npz --env CartPole-v0 {ONLINE}", marks=pytest.mark.slow
        ),
    ],
)
def test_the_time_limit_is_the_environments_unless_done_is_given(capsys, command):
    cartpole_log(done=np.isin(np.arange(230), [199, 229]))
    assert "since the environment's time limit is 200" in said(capsys, command)
    assert transitions() == 229
    said(capsys, f"{command} --done terminated")
    assert transitions() == 230


def test_no_agent_learns_from_zeros_where_the_rewards_lie_in_dropped_rows(capsys):
    cartpole_log(timeouts="001 001", reward="001 001")
    for command in ("offline log.npz", "train --offline-data log.npz"):
        assert "so dqn would learn from zeros" in said(capsys, command, 2)
    assert not Path("runs").exists()
    assert "each step's reward is 0" in said(capsys, "inspect log.npz")
    said(capsys, f"offline log.npz --agent bc {SMALL}")
    said(capsys, f"offline log.npz --fields terminated=timeouts {SMALL}")
    assert transitions() == 6


def test_fields_can_say_that_a_log_has_no_rewards(capsys):
    cartpole_log(done="001 01", reward=None, r="111 11")
    assert "--fields reward=NAME" in said(capsys, "inspect log.npz", 2)
    assert "has_rewards             no" in said(capsys, "inspect log.npz --fields reward=")


def begin_as_an_earlier_release(capsys, command):
    """Such a release took every end for a truncation, and recorded no flag for that."""
    with mock.patch("jaxreplay_agents._cli.fit.arguments_of", return_value={}):
        said(capsys, f"{command} --done truncated")


@pytest.mark.slow
def test_a_run_resumes_with_the_reading_that_it_began_with(capsys):
    cartpole_log(done="001 01")
    begin_as_an_earlier_release(capsys, f"offline log.npz {SMALL}")
    command = f"offline log.npz --resume {SMALL}"
    assert "goes on reading its log as it began to" in said(capsys, command)
    assert transitions() == 3
    assert "Resume it with the same files" in said(capsys, f"{command} --done terminated", 2)
    cartpole_log(done="01 001")
    assert "Resume it with the same files" in said(capsys, command, 2)


@pytest.mark.slow
def test_a_run_resumes_whose_ends_were_truncations_in_one_file_and_terminal_in_another(capsys):
    cartpole_log(terminals="001 01")
    Path("log.npz").rename("other.npz")
    cartpole_log(done="001 01")
    command = f"offline log.npz other.npz {SMALL}"
    begin_as_an_earlier_release(capsys, command)
    assert "goes on reading its log as it began to" in said(capsys, f"{command} --resume")
    assert transitions() == 3 + 5
