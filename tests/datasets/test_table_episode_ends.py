"""Where a table's episodes end and why, from whichever columns it has."""

import re
import tracemalloc

import gymnasium
import numpy as np
import pytest
from any_gymnasium import new_gymnasium
from step_tables import KINDS, digits, numbered, story, write

from jaxreplay import datasets
from jaxreplay.datasets._files import row_reader
from jaxreplay.datasets._formats import table


@pytest.fixture(autouse=True)
def _in_a_scratch_folder_with_small_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(table, "_BLOCK_VALUES", 16 * 3)


def read(columns, name="log.npz", **options):
    return story(datasets.Stream(write(numbered(**columns), name), **options).load())


def ended(*lengths):
    """Returns the flag of episodes that have these lengths."""
    return " ".join("0" * (length - 1) + "1" for length in lengths)


# ---- A flag that only says "ended" ----


@pytest.mark.parametrize(
    "columns",
    [
        {"done": "001 01 001 0"},
        {"is_done": "001 01 001 0"},
        {"not_done": "110 10 110 1"},
        {"masks": "110 10 110 1"},
        {"discount": 0.99 * digits("110 10 110 1")},
        {"done": "001 01 001 0", "masks": "110 10 110 1"},
        {"episode_starts": "100 10 100 1"},
        {"episode": "777 33 555 0"},
        {"eps_id": list("aaabbcccd")},
        {"step": "012 01 012 0"},
        {"t": "123 12 123 1"},
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("kind", ["npz", "csv"])
def test_the_greatest_length_is_the_time_limit_if_episodes_share_it(columns, kind):
    assert read(columns, f"log.{kind}") == "0 1| 3 4! 5 6|"


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ({"done": "001 01"}, {}, "0 1 2! 3 4!"),
        ({"done": "001 01"}, {"done": "truncated"}, "0 1| 3|"),
        ({"done": "01 01"}, {"done": "terminated"}, "0 1! 2 3!"),
        ({"done": "01 01"}, {"time_limit": 3}, "0 1! 2 3!"),
        ({"done": "1 1 1", "reward": "0 1 0"}, {}, "0! 1! 2!"),
        # An episode that only breaks off neither terminates nor counts towards the limit.
        ({"done": "001 000"}, {}, "0 1 2! 3 4|"),
        ({"done": "001 000 01", "episode": "000 111 22"}, {}, "0 1 2! 3 4| 6 7!"),
        ({"done": "001 00", "reward": "000 01"}, {}, "0 1 2! 3|"),
        # With no flag, the last episode may be whole.
        ({"episode": "000 111"}, {}, "0 1| 3 4|"),
        ({"episode": "000 11", "reward": "001 01"}, {}, "0 1 2! 3 4!"),
        ({"episode": "000 11 22", "timeouts": "001 00 00"}, {}, "0 1| 3 4! 5|"),
    ],
)
def test_a_done_flag_is_read_by_lengths_unless_done_or_time_limit_is_given(
    columns, options, expected
):
    assert read(columns, **options) == expected


@pytest.mark.parametrize("flag", ["done", "terminals"])
def test_a_sparse_reward_at_the_time_limit_is_kept(flag):
    log = {flag: "001 001 001", "reward": "001 000 011"}
    assert read(log, time_limit=3) == "0 1 2! 3 4| 6 7|"
    assert read(log, time_limit=3, done="truncated") == "0 1| 3 4| 6 7|"
    # With next observations, truncation drops no row.
    following = [1, 2, 9, 4, 5, 9, 7, 8, 9]
    assert read(log | {"next_obs": following}, time_limit=3) == "0 1 2| 3 4 5| 6 7 8|"


@pytest.mark.parametrize("kind", KINDS)
def test_files_of_one_episode_each_tell_their_time_limit_together(kind):
    def load(*flags):
        paths = [write(numbered(done=flag), f"{i}.{kind}") for i, flag in enumerate(flags)]
        return story(datasets.load(paths))

    assert load("01", "001", "001") == "0 1! 0 1| 0 1|"
    assert load("01", "001") == "0 1! 0 1 2!"
    # A file of several episodes speaks for itself.
    assert load("001", "01 0001", "001") == "0 1| 0 1! 2 3 4 5! 0 1|"


def test_a_fault_among_files_of_one_episode_is_named_by_its_own_file():
    paths = [write(numbered(done="01"), "a.npz"), "b.npz"]
    with pytest.raises(ValueError, match=r"^b\.npz: no such file"):
        datasets.load(paths)


def test_shuffled_transitions_have_no_lengths_to_tell_a_limit_by():
    log = {"done": "01 01 01", "next_obs": [9] * 6}
    assert read(log) == read(log, time_limit=2) == "0| 1! 2| 3! 4| 5!"
    assert read({"terminals": "01 01 01", "next_obs": [9] * 6}, time_limit=2) == read(log)


def test_the_notes_say_why_episodes_count_as_terminated_or_truncated():
    stream = datasets.Stream(write(numbered(done="001 01 001")))
    stream.summary()
    (note,) = stream.notes
    assert re.search(r"log\.npz: .*1 as terminated and 2 as truncated.*time limit is 3", note)


def test_imitations_rollouts_of_one_length_met_a_time_limit():
    log = {"obs": np.arange(8), "acts": [0] * 5, "rews": "01 01 1", "indices": [2, 4]}
    path = write(log | {"terminal": "111"})
    assert story(datasets.load(path)) == "0 1| 3 4| 6!"
    assert story(datasets.load(path, done="terminated")) == "0 1! 3 4! 6!"


# ---- Other names of flags ----


@pytest.mark.parametrize(
    "columns",
    [
        {"is_terminal": "01 000 01", "is_last": "01 001 01"},
        {"Terminal flag": "01 000 01", "was_truncated": "00 001 00"},
        {"done": "01 001 01", "TimeLimit.truncated": "00 001 00"},
        {"dones_float": "01 001 01", "masks": "10 111 10"},
        {"done": "01 001 01", "discount": "10 111 10"},
        {"episode": "00 111 22", "not_done": "10 111 10"},
    ],
    ids=" ".join,
)
def test_two_flags_tell_termination_from_truncation_under_any_of_their_names(columns):
    assert read(columns, "log.csv") == "0 1! 2 3| 5 6!"


@pytest.mark.parametrize(
    "other",
    [
        {"discount": [0.99] * 5},
        {"discount": [0, 0.1, 0, 0.1, 0.1]},
        {"masks": np.zeros((5, 2))},
        {"env": ["CartPole-v1"]},
        {"episode": 7},
        {"timestep": [0.02, 0.021, 0.019, 0.02, 0.02]},
        {"step": [5] * 5},
        {"t": [20, 21, 20, 22, 20]},
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("flag", ["done", "terminals"])
def test_a_column_that_is_only_named_like_a_flag_or_counter_changes_no_end(flag, other):
    assert read({flag: "0001 1"} | other) == "0 1 2 3! 4!"


def test_rows_in_the_layout_of_rlds_are_not_taken_for_steps():
    log = {"is_first": "100 10", "is_last": "001 01", "is_terminal": "001 00"}
    with pytest.raises(ValueError, match="last row is usually its final observation"):
        read(log)
    assert read(log, fields={"terminated": "is_terminal"}) == "0 1 2! 3|"


# ---- Terminals without timeouts ----


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "cue",
    [
        {"episode": "000 11 222"},
        {"traj_id": list("aaabbccc")},
        {"episode_starts": "100 10 100"},
        {"step": "012 01 012"},
        {"timestep": "123 12 123"},
        {"frame_index": "048 04 048"},
        {"time": 0.05 * digits("012 01 012")},
        {"worker": "000 11 111"},
    ],
    ids=" ".join,
)
def test_no_step_joins_two_episodes_that_another_column_tells_apart(cue, kind):
    assert read({"terminals": "000 01 000"} | cue, f"log.{kind}") == "0 1| 3 4! 5 6|"


def test_a_clock_column_of_text_tells_episodes_apart():
    clock = {"time": [f"00:0{second}" for second in "012010"], "terminals": "000 01 0"}
    assert read(clock, "log.csv") == "0 1| 3 4!"


def test_a_step_column_named_in_fields_tells_episodes_apart_even_if_fractional():
    log = {"terminals": "000 01", "elapsed": [0.01, 0.12, 0.19, 0.02, 0.11]}
    assert read(log, fields={"step": "elapsed"}) == "0 1| 3 4!"


def test_no_step_spans_rows_that_a_counter_shows_to_be_missing():
    log = {"step": [*range(11), 14, 15], "terminals": ended(13)}
    assert read(log) == "0 1 2 3 4 5 6 7 8 9| 11 12!"


def test_the_time_limit_counts_from_a_reset_that_only_next_observations_show():
    log = {"terminals": "00 001", "next_obs": [1, 9, 3, 4, 9]}
    assert read(log, time_limit=4) == "0 1| 2 3 4!"


def test_done_leaves_a_flag_of_terminations_alone_until_fields_renames_it():
    log = {"terminals": "01 01"}
    assert read(log) == read(log, done="truncated") == "0 1! 2 3!"
    renamed = {"terminated": None, "done": "terminals"}
    assert read(log, done="truncated", fields=renamed) == "0| 2|"
    assert read({"terminals": "01 00", "timeouts": "00 01"}, done="truncated") == "0 1! 2|"


def test_the_notes_say_that_terminals_alone_may_hide_resets():
    for options, expected in [({}, True), ({"time_limit": 3}, False)]:
        stream = datasets.Stream(write(numbered(terminals="000 01 01")), **options)
        stream.summary()
        assert any("run on into the next" in note for note in stream.notes) == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"step": "0 3 1 4 2"}, "step[4] is 2, but it must rise within an episode, or restart"),
        ({"step": "0 0 1 1 2"}, "step[1] is 0, but the row before has the same"),
        ({"episode": "00 11 00"}, "episode[4] goes back to an earlier episode"),
    ],
)
def test_rows_whose_order_cannot_be_told_are_refused(columns, message):
    rows = len(digits(*columns.values()))
    with pytest.raises(ValueError, match=re.escape(message)):
        read(columns | {"terminals": [0] * rows})


def test_a_counter_tells_a_reused_id_from_an_episode_that_goes_on():
    log = {"episode": "00 11 00", "terminals": "00 00 00"}
    assert read(log | {"step": "01 01 01"}) == "0| 4| 2|"
    assert read(log | {"step": "01 01 23"}) == "0 1 4| 2|"


# ---- An environment's limit ----


@pytest.mark.parametrize(
    ("columns", "limit", "expected"),
    [
        ({"done": "001 01"}, 3, "0 1| 3 4!"),
        ({"done": "01 01"}, 50, "0 1! 2 3!"),
        ({"done": "01 01 01 01 01"}, 50, "0 1! 2 3! 4 5! 6 7! 8 9!"),
        ({"terminals": "000 01"}, 3, "0 1| 3 4!"),
        ({"terminals": "001 01"}, 3, "0 1| 3 4!"),
        ({"terminals": "000 001"}, 3, "0 1| 3 4 5!"),
        ({"terminals": "01 000 01", "next_obs": np.arange(1, 8)}, 3, "0 1! 2 3 4| 5 6!"),
        ({"reward": "111 111"}, 3, "0 1| 3 4|"),
        # This `done` holds terminations alone, and two runs tie by chance.
        ({"done": "000 01 01"}, 3, "0 1| 3 4! 5 6!"),
        ({"done": "000 01 000 01"}, 3, "0 1| 3 4! 5 6| 8 9!"),
        ({"terminals": "000 01 000 01"}, 3, "0 1| 3 4! 5 6| 8 9!"),
    ],
)
def test_an_environments_limit_serves_a_file_that_agrees_with_it(columns, limit, expected):
    assert read(columns, env_limit=limit) == expected


@pytest.mark.parametrize(
    ("columns", "limit"),
    [
        ({"done": ended(5, 5, 5, 3)}, 3),
        ({"done": ended(5, 3), "episode": "00000 111"}, 3),
        ({"episode_starts": "10000 100 10000"}, 3),
        ({"terminals": ended(5, 5, 5, 3)}, 3),
        ({"terminals": ended(5, 3), "episode": "00000 111"}, 3),
        ({"terminals": ended(5, 3), "step": "01234 012"}, 3),
        ({"terminals": ended(5, 3), "next_obs": [1, 2, 3, 4, 9, 6, 7, 9]}, 3),
        ({"terminals": ended(5, 3), "timeouts": [0] * 8}, 3),
        ({"terminals": "0000 0000", "timeouts": "0001 0001"}, 3),  # As antmaze, with a row more.
        ({"terminated": ended(3, 3)}, 3),
        ({"terminals": "1 1 1", "reward": "0 1 0"}, 1),
    ],
)
def test_an_environments_limit_leaves_a_log_that_had_another_alone(columns, limit):
    assert read(columns, env_limit=limit) == read(columns)


def test_done_and_time_limit_override_an_environments_limit():
    assert read({"done": "001 01"}, env_limit=3, done="terminated") == "0 1 2! 3 4!"
    assert read({"terminals": "00001"}, env_limit=3, done="terminated") == "0 1 2 3 4!"
    assert read({"terminals": "00001"}, env_limit=3, time_limit=9) == "0 1 2 3 4!"


def test_an_environments_limit_does_not_cut_a_log_without_flags_that_it_does_not_divide():
    with pytest.raises(ValueError, match="it lacks terminals"):
        read({"reward": "11111"}, env_limit=3)


# ---- Several environments ----


@pytest.fixture(scope="module")
def played():
    """Rows of three CartPoles that step in a random order, with all that a logger might keep."""
    rng = np.random.default_rng(0)
    envs = [gymnasium.make("CartPole-v1", max_episode_steps=15) for _ in range(3)]
    obs = [env.reset(seed=i)[0] for i, env in enumerate(envs)]
    episode, step, rows = [0, 1, 2], [0, 0, 0], []
    for i in rng.integers(3, size=300):
        action = rng.integers(2)
        next_obs, _, terminated, truncated, _ = envs[i].step(action)
        flags = {"terminated": terminated and not truncated, "truncated": truncated}
        rows.append(
            {"env_id": i, "episode": episode[i], "step": step[i], "done": terminated or truncated}
            | {f"obs_{k}": obs[i][k] for k in range(4)}
            | {f"next_obs_{k}": next_obs[k] for k in range(4)}
            | {"obs": obs[i], "next_obs": next_obs, "action": action, "reward": len(rows), **flags}
        )
        obs[i] = next_obs
        step[i] += 1
        if terminated or truncated:
            obs[i], episode[i], step[i] = envs[i].reset()[0], max(episode) + 1, 0
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("has_next", [False, True])
@pytest.mark.parametrize(
    "cues",
    [
        "env_id terminated truncated",
        "env_id done",
        "env_id step terminated",
        "episode terminated",
        "episode step done",
        "env_id episode",
    ],
)
def test_interleaved_environments_give_the_episodes_that_each_played(played, cues, has_next, kind):
    vectors = ["obs", "next_obs"] if has_next else ["obs"]
    if kind == "csv":
        vectors = [f"{name}_{k}" for name in vectors for k in range(4)]
    names = [*vectors, "action", "reward", *cues.split()]
    episodes = datasets.load(write({name: played[name] for name in names}, f"log.{kind}"))

    # A row's reward is its number.
    each = [np.flatnonzero(played["episode"] == i) for i in np.unique(played["episode"])]
    assert sorted(episodes.returns) == sorted(rows.sum() for rows in each)
    steps = episodes.steps
    rows = steps.reward.astype(int)
    dropped = [last for *_, last in each if not has_next and not played["terminated"][last]]
    assert sorted([*rows, *dropped]) == list(range(300))
    np.testing.assert_array_equal(steps.terminated, played["terminated"][rows])
    np.testing.assert_array_equal(steps.obs, played["obs"][rows])
    going_on = ~steps.terminated
    np.testing.assert_array_equal(steps.next_obs[going_on], played["next_obs"][rows][going_on])


@pytest.mark.parametrize("has_next", [False, True])
@pytest.mark.parametrize("count", [1, 3])
@new_gymnasium
def test_the_resets_of_a_gymnasium_vector_join_no_two_episodes(count, has_next):
    envs = gymnasium.make_vec("CartPole-v1", count, "sync", max_episode_steps=15)
    rng, obs, rows = np.random.default_rng(0), envs.reset(seed=0)[0], []
    for action in rng.integers(2, size=(100, count)):
        next_obs, *outcome, _ = envs.step(action)
        rows.append((np.arange(count), obs, action, *outcome, next_obs if has_next else obs))
        obs = next_obs
    names = ["env", "obs", "action", "reward", "terminated", "truncated"]
    names.append("next_obs" if has_next else "unused")
    log = dict(zip(names, map(np.concatenate, zip(*rows, strict=True)), strict=True))

    episodes = datasets.load(write(log))
    assert (episodes.rows, episodes.returns.sum()) == (100 * count, log["reward"].sum())
    steps = episodes.steps
    assert steps.terminated.sum() == log["terminated"].sum()
    # Euler's method: position and angle move by 0.02 s of their speeds.
    moved = steps.obs[:, ::2] + 0.02 * steps.obs[:, 1::2]
    going_on = ~steps.terminated
    np.testing.assert_allclose(steps.next_obs[going_on, ::2], moved[going_on], atol=1e-6)


def test_a_first_step_without_a_reward_is_not_taken_for_an_autoreset():
    log = {"terminated": "01 01 01 01", "reward": "01 01 01 01"}
    assert read(log) == "0 1! 2 3! 4 5! 6 7!"
    assert read({"terminated": "1 01 01 01", "reward": "1 01 01 01"}) == "0! 1 2! 3 4! 5 6!"


def test_a_bad_value_among_interleaved_rows_is_named_by_its_place_in_the_file():
    log = {"env": "010101", "terminals": "000011", "obs": [0.5, np.inf, 2, 3, 4, 5]}
    with pytest.raises(ValueError, match="line 3: obs is inf"):
        read(log, "log.csv")


def test_fields_names_the_column_of_environments_or_says_that_there_is_none():
    log = {"terminals": "0011"}
    assert read(log | {"rank": "0101"}, fields={"env": "rank"}) == "0 2! 1 3!"
    assert read(log | {"worker": "0101"}, fields={"env": None}) == "0 1 2! 3!"


def test_arrays_of_time_and_environment_are_refused_with_the_way_out():
    zeros = np.zeros((5, 2))
    path = write({"obs": np.zeros((5, 2, 3)), "actions": zeros, "rewards": zeros, "dones": zeros})
    with pytest.raises(ValueError, match=r"rewards has shape \(5, 2\).*add a column env"):
        datasets.load(path)


# ---- OGBench ----

# Two trajectories of four observations. The task is solved at observations 1, 2 and 6.
REGULAR = {"obs": [0, 1, 2, 4, 5, 6], "next_obs": [1, 2, 3, 5, 6, 7], "terminals": "001 001"}
COMPACT = {"obs": np.arange(8), "terminals": "0011 0011", "valids": "1110 1110"}


@pytest.mark.parametrize("layout", [REGULAR, COMPACT], ids=["regular", "compact"])
def test_ogbench_terminates_where_its_mask_is_zero_and_truncates_at_its_terminals(layout):
    log = layout | {"actions": np.zeros(len(layout["obs"]))}
    with pytest.warns(RuntimeWarning, match="no rewards"):
        plain = datasets.load(write(log))
    assert story(plain) == "0 1 2| 4 5 6|"

    solved = np.isin(layout["obs"], [1, 2, 6])
    single_task = datasets.load(write(log | {"rewards": solved - 1.0, "masks": 1.0 - solved}))
    assert story(single_task) == "0 1! 2! 4 5 6!"
    assert single_task.returns.tolist() == [-1, 0, -2]
    for episodes in (plain, single_task):
        assert episodes.steps.next_obs.tolist() == [1, 2, 3, 5, 6, 7]

    unsolved = {"rewards": -np.ones(len(solved)), "masks": np.ones(len(solved))}
    assert story(datasets.load(write(log | unsolved))) == "0 1 2| 4 5 6|"


def test_masks_that_only_repeat_the_terminals_leave_the_time_limit_its_effect():
    assert read({"terminals": "000 01", "masks": "111 10"}, time_limit=3) == "0 1| 3 4!"


def test_interleaved_rows_are_sorted_with_a_small_share_of_them_in_memory(monkeypatch):
    monkeypatch.setattr(table, "_BLOCK_VALUES", 2**15)
    monkeypatch.setattr(row_reader, "_BLOCK_BYTES", 2**17)
    row = np.arange(4000)
    obs = np.zeros((4000, 2048), np.float32)
    stream = datasets.Stream(write(numbered(env=row % 4, terminated=row % 80 >= 76, obs=obs)))
    tracemalloc.start()
    try:
        assert stream.summary()["episodes"] == 200
        assert tracemalloc.get_traced_memory()[1] < obs.nbytes / 3
    finally:
        tracemalloc.stop()
