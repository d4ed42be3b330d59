"""A robot's YAML log becomes the right transitions, or is refused with the place at fault."""

import json
import re

import jax
import numpy as np
import pytest
import yaml

from jaxreplay_agents import robot
from jaxreplay_agents.robot import _runs

pytestmark = pytest.mark.usefixtures("quick_compile")


def record(step, **changes):
    """Its distance is its step number, and its v a sixteenth of that."""
    fields = {
        "latest_scan": [2.0] * 39 + [np.inf],
        "distance": float(step),
        "cos": 0.001,
        "sin": -1.0,
        "collision": False,
        "goal": False,
        "action": [step / 16, -0.5],
    }
    return {name: value for name, value in (fields | changes).items() if value is not None}


CLEAN = {1: record(1), 2: record(2), 3: record(3), 4: record(4, goal=True)}
TEXT = yaml.safe_dump(CLEAN)


@pytest.fixture
def write(tmp_path):
    def write(log, name="log.yml"):
        text = log if isinstance(log, str | bytes) else yaml.safe_dump(log, sort_keys=False)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


def story(episodes):
    """Each transition's two records, then ! if terminated and | if truncated."""
    steps = episodes.steps
    return " ".join(
        f"{obs:g}>{next_obs:g}{'!' * int(terminated)}{'|' * int(truncated)}"
        for obs, next_obs, terminated, truncated in zip(
            steps.obs[:, 20], steps.next_obs[:, 20], steps.terminated, steps.truncated, strict=True
        )
    )


def test_the_default_state_is_binned_ranges_then_the_goal_and_the_command():
    scan = [np.inf, np.inf, np.inf, 8.0, *range(36, 0, -1)]
    state, terminal = robot.default_state(record(4, latest_scan=scan))
    np.testing.assert_allclose(state, [7, 7, *range(35, 0, -2), 4, 0.001, -1, 0.25, -0.5])
    assert not terminal


def test_a_nan_range_is_no_return_and_hides_no_obstacle_beside_it():
    fields = record(1, latest_scan=[np.nan, np.nan, np.nan, 0.35, *[2] * 36])
    np.testing.assert_allclose(robot.default_state(fields)[0][:3], [7, 0.35, 2])
    assert robot.default_reward(fields, [1, 0]) == pytest.approx(1 - 0.5)


def test_no_range_is_left_out_when_the_bins_are_uneven():
    for i in range(33):
        state, _ = robot.default_state(record(1, latest_scan=np.arange(33) != i))
        assert sorted(state[:20]) == [0] + [1] * 19


@pytest.mark.parametrize(
    ("changes", "reward"),
    [
        ({}, 0.75 - 0.25),
        ({"latest_scan": [3, 0.35, np.inf]}, 0.75 - 0.25 - 0.5),
        ({"collision": True}, -100),
        ({"collision": True, "goal": True}, 100),
    ],
)
def test_the_default_reward_matches_cases_worked_by_hand(changes, reward):
    assert robot.default_reward(record(1, **changes), [0.75, -0.5]) == pytest.approx(reward)


def test_transitions_follow_numeric_order_and_stop_at_terminals_and_gaps(write):
    ends = {3: {"collision": True}, 4: {"goal": True}, 12: {"goal": True}}
    steps = [10, 9, 1, 2, 3, 4, 5, 6, 8, 12, 14]
    episodes = robot.load(write({str(step): record(step, **ends.get(step, {})) for step in steps}))
    assert story(episodes) == "1>2 2>3! 5>6| 8>9 9>10|"
    assert (len(episodes), episodes.rows) == (3, 11)
    assert episodes.returns.tolist() == [2 / 16 - 0.25 - 100, 6 / 16 - 0.25, 19 / 16 - 0.5]


@pytest.mark.parametrize(("action_from", "v"), [("next", [2, 3, 4]), ("same", [1, 2, 3])])
def test_the_action_is_scaled_and_the_reward_sees_it_as_logged(write, action_from, v):
    options = {"low": [0, -2], "high": [0.5, 2]}
    steps = robot.load(
        write(CLEAN),
        reward=lambda arrived, action: 100 * arrived["distance"] + 16 * action[0],
        action_from=action_from,
        **options,
    ).steps
    assert steps.reward.tolist() == [200 + v[0], 300 + v[1], 400 + v[2]]
    assert steps.action.tolist() == [[each / 4 - 1, -0.25] for each in v]
    assert robot.to_command(steps.action, **options).tolist() == [[each / 16, -0.5] for each in v]


def test_a_reset_truncates_the_episode_even_into_a_terminal_record(write):
    log = CLEAN | {4: record(9, goal=True), 5: record(5), 6: record(6)}
    episodes = robot.load(write(log), is_reset=lambda a, b: b["distance"] - a["distance"] > 1)
    assert story(episodes) == "1>2 2>3| 5>6|"


def test_no_transition_spans_two_files_or_two_documents(write):
    first, second, third = ({step: record(step) for step in (n, n + 1)} for n in (1, 3, 5))
    paths = [write(yaml.safe_dump_all([first, second])), str(write(third, "more.yml"))]
    assert story(robot.load(paths)) == "1>2| 3>4| 5>6|"


def test_a_users_state_reads_its_own_fields_in_any_letter_case(write):
    log = [{"Pose": {"X": x}, "Stop": x == 3, "action": [0, 0]} for x in range(4)]
    steps = robot.load(
        write(log),
        state=lambda record: ([record["pose"]["x"]], record["STOP"]),
        reward=lambda record, action: 0,
    ).steps
    assert (steps.next_obs.tolist(), steps.terminated.tolist()) == ([[1], [2], [3]], [0, 0, 1])


SHARED_SCAN = record(1)["latest_scan"]
SAVED_OTHERWISE = {
    "list": list(CLEAN.values()),
    "json": json.dumps(CLEAN),
    "bom": "\ufeff" + TEXT,
    "utf-16": TEXT.encode("utf-16"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "title and blank lines": "# Run 7\n\n---\n" + TEXT.replace("\n", "\n\n") + "---\n",
    "upper case": TEXT.upper().replace("LATEST_SCAN", "Latest Scan"),
    "exponent": TEXT.replace("0.001", "1e-3"),
    "inf": TEXT.replace(".inf", "inf"),
    ".nan for no return": TEXT.replace(".inf", ".nan"),
    "NaN for no return": TEXT.replace(".inf", "NaN"),
    "null for no return": TEXT.replace(".inf", "null"),
    "padded keys": re.sub(r"(?m)^(\d):", lambda key: f"{int(key[1]) + 6:03}:", TEXT),
    "quoted": re.sub(r": (\S+)", r': "\1"', TEXT),
    "flags as numbers": TEXT.replace("false", "0").replace("true", "1"),
    "flags as words": TEXT.replace("false", "No").replace("true", "yes"),
    "standard tags": TEXT.replace("-1.0", '!!float "-1"'),
    "aliases": {step: fields | {"latest_scan": SHARED_SCAN} for step, fields in CLEAN.items()},
    "merge": re.sub(
        r"(?m)^[234]:", r"\g<0>\n  <<: *first", TEXT.replace("  sin: -1.0\n", "")
    ).replace("1:", "1: &first\n  sin: -1.0"),
}


@pytest.mark.parametrize("how", SAVED_OTHERWISE)
def test_a_log_in_another_yaml_style_or_encoding_reads_the_same(write, how):
    clean, other = robot.load(write(CLEAN)), robot.load(write(SAVED_OTHERWISE[how]))
    jax.tree.map(np.testing.assert_array_equal, clean.steps, other.steps)


def changed(**changes):
    return CLEAN | {2: record(2, **changes)}


BOMB = "a0: &a0 [0, 0]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))
CHAIN = "a0: &a0 []\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(60))
FAULTS = {
    "record 2: sin is missing": changed(sin=None),
    "record 2: goal is missing": changed(collision=True, goal=None),
    "record 2: distance is nan": changed(distance=np.nan),
    "record 2: cos is 1e+300": changed(cos=1e300),
    "record 2: cos is '0,5', but must hold numbers. Write decimals with": changed(cos="0,5"),
    "record 2: goal is 'maybe'": changed(goal="maybe"),
    "record 2: latest_scan has 39 ranges, but others have 40": changed(latest_scan=[1] * 39),
    "record 2: latest_scan[1] is -inf": changed(latest_scan=[1, -np.inf] * 20),
    "record 2: latest_scan[1] is 'far'": changed(latest_scan=[1, "far"] * 20),
    "record 2: action is [0, 5, 0, 1]": changed(action=[0, 5, 0, 1]),
    "record 1: sin is empty": TEXT.replace("-1.0", ""),
    "record 0: latest_scan has 8 ranges, but 20 bins": [record(1, latest_scan=[1] * 8)],
    "record 2 is 7, but must be a mapping": CLEAN | {2: 7},
    "record 1 is there twice": TEXT.replace("2:", "01:"),
    "the key 1 is there twice": TEXT + TEXT,
    "the key Cos is there twice": TEXT.replace("sin", "Cos"),
    "the key 'latest_scan' is not a step number": record(1),
    "it holds no record": "",
    "it holds only 'hello'": "hello",
    "Put # before a title": "Run of Tuesday\n" + TEXT,
    "there is no transition": {1: record(1), 3: record(3)},
    r"line 5, '  collision:\xa0false', is not YAML": TEXT.replace(": false", ":\xa0false"),
    "must be text in UTF-8": b"\x89HDF\r\n",
    "line 1: a key must be a name or a number": "? [1]\n: 2",
    "line 1: the tag !!python/object/apply:os.getcwd": "1: !!python/object/apply:os.getcwd []",
    "line 1: the tag !!python/name:os.getcwd is refused": "!!python/name:os.getcwd : 1",
    "line 1: the alias *a has no finished anchor": "1: &a [*a]",
    "line 18: aliases stand for": BOMB,
    "line 32: it nests deeper than the limit of 32": CHAIN,
    "line 1: it nests deeper than the limit of 32": "[" * 33 + "]" * 33,
    "nest": "[" * 1_000_000,  # A newer libyaml refuses this itself, in its own words.
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_log_names_the_file_the_place_and_the_fault(write, message):
    with pytest.raises(ValueError, match=rf"log\.yml: .*{re.escape(message)}"):
        robot.load(write(FAULTS[message]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": lambda record, action: np.nan}, "log.yml: record 2: the reward is nan"),
        ({"reward": lambda record, action: record["bonus"]}, "record 2: bonus is missing"),
        ({"is_reset": lambda a, b: b["jump"]}, "log.yml: records 1 and 2: jump is missing"),
        ({"state": lambda record: np.zeros(2)}, "record 1: state must return (state, terminal)"),
        ({"state": lambda r: ([0] * int(r["distance"]), 0)}, "record 2: the state has shape (2,)"),
        ({"high": [0.15, 1]}, "record 3: action[0] is 0.1875, but the robot takes at most"),
        ({"low": 0}, "low is [0.0], but needs a number for each of the action's 2 parts"),
        ({"low": [0, 0]}, "record 2: action[1] is -0.5, but the robot takes at least"),
        ({"action_from": "previous"}, 'action_from must be "next" or "same"'),
    ],
)
def test_a_fault_in_a_users_function_or_option_says_where_it_lies(write, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        robot.load(write(CLEAN), **options)


def test_a_bug_in_a_users_function_keeps_its_type_and_gains_the_place(write):
    with pytest.raises(ZeroDivisionError, match="while reading record 3"):
        robot.load(write(CLEAN), reward=lambda record, action: 1 / (record["distance"] - 3))


def test_only_a_long_load_shows_progress_and_only_if_wanted(write, capsys, monkeypatch):
    for quiet_seconds, progress, shown in [(1e9, True, False), (0, False, False), (0, True, True)]:
        monkeypatch.setattr(_runs, "_QUIET_SECONDS", quiet_seconds)
        robot.load(write(CLEAN), progress=progress)
        assert ("log.yml: 100%" in capsys.readouterr().err) == shown


@pytest.mark.parametrize(
    ("given", "low", "high"),
    [({}, (2 / 16, -0.5), (4 / 16, -0.5)), ({"low": [0, -1]}, (0, -1), (4 / 16, -0.5))],
)
def test_a_limit_that_is_not_given_is_the_logs_own(write, given, low, high):
    episodes = robot.load(write(CLEAN), **given)
    assert episodes.limits == (low, high)
    commands = robot.to_command(episodes.steps.action, low=low, high=high)
    np.testing.assert_allclose(commands, [[v / 16, -0.5] for v in (2, 3, 4)])


def drive(steps, resets):
    """Returns the records of a robot with inertia that often stops, and is reset at times."""
    rng = np.random.default_rng(0)
    place, heading, speed, records = 5 + 0j, 0.0, np.zeros(2), []
    for step in range(steps):
        command = rng.uniform([0, -1], [0.5, 1]) * (rng.random() > 0.2)
        speed = (speed + command) / 2
        heading += 0.3 * speed[1]
        place += 0.3 * speed[0] * np.exp(1j * heading)
        if step in resets:
            command = command * (resets[step] == "driven")
            place *= 1 if resets[step] == "turned" else 2 if abs(place) < 5 else 0.5
            heading += 2 * (resets[step] == "turned")
        bearing = np.angle(-place) - heading
        goal = {"distance": abs(place), "cos": np.cos(bearing), "sin": np.sin(bearing)}
        goal = {name: float(value + rng.normal(0, 0.005)) for name, value in goal.items()}
        records.append(record(step, action=command.tolist(), **goal))
    return records


def test_resets_are_told_from_stops_and_coasting(write):
    episodes = robot.load(write(drive(400, {100: "idle", 200: "turned", 300: "driven"})))
    assert episodes.resets == 3
    assert np.flatnonzero(episodes.steps.truncated).tolist() == [98, 197, 296, 395]


def test_frequent_resets_do_not_pass_for_fast_steps(write):
    assert robot.load(write(drive(400, dict.fromkeys(range(8, 400, 8), "driven")))).resets == 49


def test_an_arrival_that_already_shows_the_next_goal_keeps_its_reward(write):
    episodes = robot.load(write(CLEAN | {4: record(4, distance=50.0, goal=True)}))
    assert (episodes.resets, episodes.steps.reward[-1]) == (0, 100)


def test_the_real_log_reads_as_pyyaml_reads_it_but_for_its_reset(public_data):
    path = public_data / "robot" / "ros2_first4.yml"
    records = list(yaml.safe_load(path.read_text()).values())
    scans = np.nan_to_num([record["latest_scan"] for record in records], posinf=7)
    episodes = robot.load(path)
    assert (episodes.rows, len(episodes), episodes.transitions, episodes.resets) == (4, 2, 2, 1)
    bins = scans[[0, 2]].reshape(2, 20, 9).min(axis=2)
    np.testing.assert_allclose(episodes.steps.obs[:, :20], bins)
    low, high = episodes.limits
    commands = robot.to_command(episodes.steps.action, low=low, high=high)
    np.testing.assert_allclose(commands, [records[1]["action"], records[3]["action"]], atol=1e-6)
    assert robot.load(path, is_reset=lambda a, b: False).transitions == 3
