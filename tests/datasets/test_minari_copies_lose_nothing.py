"""A copy of a Minari data set loses nothing unasked, and Minari lists and loads what is saved."""

import dataclasses
import json
import os
import pickle
import re
import shutil
import warnings
from collections import OrderedDict

import gymnasium
import h5py
import jax
import minari
import minari.namespace
import numpy as np
import pytest
from any_gymnasium import new_gymnasium
from gymnasium import spaces
from helpers import bits
from minari.data_collector import EpisodeBuffer

from jaxreplay import datasets
from jaxreplay.datasets import _stream
from jaxreplay_agents.cli import main

GOAL = spaces.Box(-0.1, 0.1, (2,), np.float64)  # In 32 bits, 0.1 rounds up.
OBS = spaces.Dict(OrderedDict(goal=GOAL, cell=spaces.Discrete(9), bits=spaces.MultiBinary(3)))
ACTION = spaces.Tuple([spaces.Box(-5, 5, (1,)), spaces.MultiDiscrete([7, 7])])
keeps_order = new_gymnasium  # With an older one, Minari sorts the keys of a `Dict`.
ABOUT = {
    "author": {"Ada"},
    "author_email": {"ada@example.org"},
    "algorithm_name": "by hand",
    "code_permalink": "https://example.org/code",
    "description": "Three episodes.",
    "requirements": ["gymnasium"],
    "ref_min_score": 10.0,
    "ref_max_score": 20.0,
}
FILES = {
    "dataset_id",
    "data_format",
    "jpeg_encoding",
    "minari_version",
    "dataset_size",
    "jaxreplay",
}
WAYS = {
    "stream": lambda paths, out, **options: datasets.Stream(paths, **options).save(out),
    "load": lambda paths, out, **options: datasets.load(paths, **options).save(out),
}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


def episode(number, **changes):
    """Two steps. The last has both flags, only one, or neither."""
    time = np.arange(3)
    buffer = EpisodeBuffer(
        seed=2**63 + number,
        options={"start": {"x": [0.5, number]}, "mode": "héavy"},
        observations={
            "goal": np.stack([time / 30, np.full(3, 0.1)], axis=1),
            "cell": time + number,
            "bits": np.eye(3, dtype=np.int8),
        },
        actions=(np.float32([[0], [1]]), np.array([[1, 2], [3, number]])),
        rewards=[0.1, number / 3],
        terminations=[False, number < 2],
        truncations=[False, number == 0],
        infos={
            "won": [False, False, True],
            "arm": {"pose": np.ones((3, 2, 2)) / 3},
            "say": [*"aéc"],
        },
    )
    return dataclasses.replace(buffer, **changes)


def create(name="theirs-v0", kind="hdf5", episodes=None, **changes):
    """Returns the folder of a data set that Minari wrote."""
    about = {"env": "CartPole-v1", "eval_env": "CartPole-v0", **ABOUT, **changes}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        made = minari.create_dataset_from_buffers(
            name,
            episodes or [episode(number) for number in range(3)],
            observation_space=OBS,
            action_space=ACTION,
            data_format=kind,
            **about,
        )
    made.storage.update_metadata({"license": "CC-BY-4.0"})
    return made.storage.data_path.parent


def described(dataset):
    return {key: value for key, value in dataset.storage.metadata.items() if key not in FILES}


def assert_in_spaces(dataset):
    for each in dataset:
        for space, values in [
            (dataset.observation_space, each.observations),
            (dataset.action_space, each.actions),
        ]:
            assert space.contains(jax.tree.map(lambda column: column[1, ...], values))


@pytest.mark.parametrize("kind", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("way", WAYS)
@keeps_order
def test_minari_finds_in_a_copy_what_it_wrote(root, way, kind):
    WAYS[way](create(kind=kind), root / "once-v0")
    WAYS[way](root / "once-v0", root / "copy-v0")
    theirs, copy = minari.load_dataset("theirs-v0"), minari.load_dataset("copy-v0")
    assert described(copy) == described(theirs)
    assert list(copy.observation_space) == ["goal", "cell", "bits"]
    assert copy.recover_environment().spec.id == "CartPole-v1"
    assert minari.get_normalized_score(copy, np.array(15.0)) == 0.5
    for number, about in enumerate(copy.storage.get_episode_metadata(range(3))):
        wrote, found = episode(number), copy[number]
        assert about["seed"] == wrote.seed
        np.testing.assert_equal(about["options"], wrote.options)
        assert bits((found.observations, found.actions)) == bits(
            (wrote.observations, wrote.actions)
        )
        for column in ("rewards", "terminations", "truncations"):
            assert getattr(found, column).tolist() == getattr(wrote, column)
        np.testing.assert_equal(found.infos, wrote.infos | {"say": [b"a", "é".encode(), b"c"]})
    assert bits(datasets.load(root / "copy-v0").steps) == bits(
        datasets.load(root / "theirs-v0").steps
    )


def test_the_real_door_set_is_copied_value_for_value(root, public_data):
    source = public_data / "minari/door-human-v2"
    datasets.Stream(source).save(root / "door-v0")
    theirs, copy = minari.MinariDataset(source / "data"), minari.load_dataset("door-v0")
    assert described(copy) == described(theirs)
    assert bits([vars(each) for each in copy]) == bits([vars(each) for each in theirs])
    np.testing.assert_equal(
        *[list(d.storage.get_episode_metadata(range(25))) for d in (copy, theirs)]
    )


@pytest.mark.parametrize("kind", ["hdf5", "arrow"])
@keeps_order
def test_picked_fields_keep_their_own_spaces(root, kind):
    datasets.Stream(create(kind=kind), fields=["cell", "goal"]).save(root / "copy-v0")
    copy = minari.load_dataset("copy-v0")
    assert list(copy.observation_space.items()) == [("goal", GOAL), ("cell", spaces.Discrete(9))]
    assert copy.action_space == ACTION
    assert_in_spaces(copy)


@pytest.mark.parametrize("way", WAYS)
def test_a_copy_of_several_data_sets_keeps_their_common_metadata_and_every_author(root, way):
    other = create("other-v0", "arrow", [episode(5)], author={"Bo"}, description="One.")
    WAYS[way]([create(), other], root / "both-v0")
    both = minari.load_dataset("both-v0")
    expected = described(minari.load_dataset("theirs-v0"))
    del expected["description"]
    assert described(both) == expected | {
        "author": {"Ada", "Bo"},
        "total_episodes": 4,
        "total_steps": 8,
    }
    assert [about["seed"] - 2**63 for about in both.storage.get_episode_metadata([2, 3])] == [2, 5]


@pytest.mark.parametrize("way", WAYS)
def test_a_copy_with_an_input_of_another_format_keeps_no_shared_metadata(root, tmp_path, way):
    steps = datasets.load(create()).steps
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update({f"observations/{key}": column for key, column in steps.obs.items()})
        file.update({f"actions/_index_{i}": column for i, column in enumerate(steps.action)})
        file.update(rewards=steps.reward, terminals=np.arange(6) == 5, timeouts=np.zeros(6))
    WAYS[way]([tmp_path / "log.h5", root / "theirs-v0"], root / "both-v0")
    both = minari.load_dataset("both-v0")
    assert (both.env_spec, both.storage.metadata["author"]) == (None, {"Ada"})
    seeds = [about.get("seed") for about in both.storage.get_episode_metadata(range(4))]
    assert seeds == [None, 2**63, 2**63 + 1, 2**63 + 2]
    assert_in_spaces(both)


@pytest.mark.parametrize("in_place", [False, True])
@keeps_order
def test_changed_rewards_keep_the_spaces_and_the_credit_but_not_the_scores(root, in_place):
    episodes = datasets.load(create())
    if in_place:
        episodes.steps.reward[:] = 7
    else:
        steps = episodes.steps._replace(reward=np.full(6, 7, np.float32))
        episodes = dataclasses.replace(episodes, steps=steps)
    episodes.save(root / "copy-v0")
    copy = minari.load_dataset("copy-v0")
    kept = {"author", "author_email", "license", "observation_space", "action_space"}
    assert described(copy).keys() == kept | {"total_episodes", "total_steps"}
    assert (copy.observation_space, copy.action_space) == (OBS, ACTION)
    assert (copy[0].rewards.tolist(), copy[0].infos) == ([7, 7], None)
    assert_in_spaces(copy)


def test_changed_observations_get_a_space_of_their_own(root):
    episodes = datasets.load(create())
    obs, next_obs = jax.tree.map(lambda x: x + 9, (episodes.steps.obs, episodes.steps.next_obs))
    steps = episodes.steps._replace(obs=obs, next_obs=next_obs)
    dataclasses.replace(episodes, steps=steps).save(root / "copy-v0")
    copy = minari.load_dataset("copy-v0")
    assert copy[0].observations["cell"].tolist() == [9, 10, 11]
    assert (copy.env_spec, copy.action_space) == (None, ACTION)
    assert_in_spaces(copy)


def test_steps_that_were_cut_off_within_an_episode_are_all_saved(root):
    episodes = datasets.load(create())
    steps = jax.tree.map(lambda column: column[:3], episodes.steps)
    dataclasses.replace(episodes, steps=steps).save(root / "copy-v0")
    copy = minari.load_dataset("copy-v0")
    assert [each.truncations.tolist() for each in copy] == [[False, False], [True]]


def test_added_extras_join_the_infos_and_pickled_episodes_still_copy_the_rest(root):
    episodes = pickle.loads(pickle.dumps(datasets.load(create())))
    steps = episodes.steps._replace(extras=np.arange(6, dtype=np.int32))
    dataclasses.replace(episodes, steps=steps).save(root / "once-v0")
    datasets.Stream(root / "once-v0").save(root / "copy-v0")
    assert minari.load_dataset("copy-v0")[1].infos.keys() == {"arm", "extras", "say", "won"}
    assert datasets.load(root / "copy-v0").steps.extras.tolist() == [0, 1, 2, 3, 4, 5]


def test_episodes_whose_files_are_gone_save_with_narrowed_spaces_and_record_the_loss(root):
    episodes = datasets.load(create())
    shutil.rmtree(root / "theirs-v0")
    with pytest.warns(RuntimeWarning, match="infos, seeds and 64-bit values cannot be copied"):
        episodes.save(root / "theirs-v0")
    copy = minari.load_dataset("theirs-v0")
    assert copy.observation_space["goal"] == spaces.Box(-0.1, 0.1, (2,), np.float32)
    assert copy.env_spec.id == "CartPole-v1"
    assert_in_spaces(copy)
    assert "have changed or gone" in datasets.load(root / "theirs-v0").missing[0]


@keeps_order
def test_metadata_that_minari_0_4_kept_in_the_file_is_copied(root):
    data = create() / "data"
    about = json.loads((data / "metadata.json").read_text()) | {"author": "Ada"}
    (data / "metadata.json").unlink()
    with h5py.File(data / "main_data.hdf5", "a") as file:
        file.attrs.update(about)
    datasets.Stream(data).save(root / "copy-v0")
    copy = minari.load_dataset("copy-v0")
    assert (copy.observation_space, copy.storage.metadata["author"]) == (OBS, {"Ada"})
    assert minari.get_normalized_score(copy, np.array(20.0)) == 1


def test_an_option_too_large_for_a_plain_hdf5_group_is_copied(root):
    maze = np.arange(10_000).tolist()
    datasets.Stream(create("a-v0", "arrow", [episode(0, options={"maze": maze})])).save(
        root / "b-v0"
    )
    (about,) = minari.load_dataset("b-v0").storage.get_episode_metadata([0])
    assert about["options"]["maze"].tolist() == maze


def with_linked_info(folder):
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        file["episode_1/infos/far"] = h5py.ExternalLink("other.h5", "/")
    return folder


@pytest.mark.parametrize(
    ("make", "part"),
    [
        (lambda: with_linked_info(create()), "infos/far"),
        (lambda: create("a-v0", "arrow", [episode(0, options={"x": None})]), "episodes' options/x"),
    ],
)
def test_a_part_that_cannot_be_copied_needs_allow_partial_and_hinders_no_load(tmp_path, make, part):
    stream = datasets.Stream(folder := make())
    assert datasets.load(folder).missing == ()
    with pytest.raises(ValueError, match=f"its {part} cannot be copied: .* allow_partial=True"):
        stream.save(tmp_path / "out")
    assert os.listdir(tmp_path) == ["root"]
    with pytest.warns(RuntimeWarning, match=part):
        stream.save(tmp_path / "out", allow_partial=True)
    assert minari.MinariDataset(tmp_path / "out/data")[0].infos.keys() == {"arm", "say", "won"}
    assert part in datasets.load(tmp_path / "out").missing[0]


def partial(damage):
    folder = create("part-v0", "hdf5" if damage == "no group" else "arrow")
    if damage == "no group":
        with h5py.File(folder / "data/main_data.hdf5", "a") as file:
            del file["episode_1"]
    elif damage == "no folder":
        shutil.rmtree(folder / "data/1")
    elif damage == "no table":
        (folder / "data/1/part-0.arrow").unlink()
    else:
        (folder / "data/1/part-0.arrow").write_text(damage)
    return folder


LACKS = "part-v0: it lacks 1 of 3 episodes: 1."


@pytest.mark.parametrize(
    "damage", ["no group", "no folder", "no table", "", "version https://git-lfs"]
)
def test_a_partial_data_set_is_not_saved_unasked(tmp_path, damage):
    with pytest.raises(ValueError, match=f"{LACKS} .*allow_partial=True"):
        datasets.Stream(partial(damage)).save(tmp_path / "new" / "out")
    assert os.listdir(tmp_path) == ["root"]


def test_a_partial_folder_is_refused_before_earlier_inputs_are_read(tmp_path):
    with pytest.raises(ValueError, match=LACKS):
        datasets.Stream([tmp_path / "absent.npz", partial("no group")]).save(tmp_path / "out")


SAVES = {
    "stream": lambda path, out: datasets.Stream(path).save(out, allow_partial=True),
    "load": WAYS["load"],
}


@pytest.mark.parametrize("way", SAVES)
def test_what_was_missing_is_on_record_in_every_later_copy(tmp_path, way):
    with pytest.warns(RuntimeWarning, match=LACKS):
        SAVES[way](partial("no folder"), tmp_path / "once")
    datasets.Stream(tmp_path / "once").save(tmp_path / "twice")
    stream = datasets.Stream(tmp_path / "twice")
    assert stream.summary()["episodes"] == 2
    assert stream.notes == [f"{tmp_path / 'twice'}: it was saved incomplete: {LACKS}"]
    assert datasets.load(tmp_path / "twice").missing == (LACKS,)


@pytest.mark.parametrize("way", SAVES)
def test_data_found_missing_after_the_last_episode_makes_a_save_partial(tmp_path, monkeypatch, way):
    def read(path, context):
        yield "all", plain()
        context.warn_missing("its end is cut off.")

    with monkeypatch.context() as patch:
        patch.setattr(_stream.detect, "read", read)
        with pytest.raises(ValueError, match=r"its end is cut off\. To write"):
            datasets.Stream("log").save(tmp_path / "out")
        with pytest.warns(RuntimeWarning, match="cut off"):
            SAVES[way]("log", tmp_path / "out")
    assert datasets.load(tmp_path / "out").missing == ("log: its end is cut off.",)


def test_convert_needs_allow_partial_for_a_partial_data_set(tmp_path, capsys):
    command = ["convert", str(partial("no group")), str(tmp_path / "out")]
    assert main(command) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(f"{LACKS} .*--allow-partial", line)
    assert os.listdir(tmp_path) == ["root"]
    assert main([*command, "--allow-partial"]) == 0
    assert datasets.load(tmp_path / "out").missing == (LACKS,)


def plain():
    return datasets.Episodes.from_arrays(obs=[0.0, 1, 2], action=[0, 1, 0], reward=[1, 1, 1])


@pytest.mark.parametrize("name", ["mine-v0", "lab/arm/mine-v12", "a/b/é_1-v0"])
def test_minari_lists_and_loads_what_is_saved_under_its_root(root, name):
    plain().save(root / name)
    assert list(minari.list_local_datasets()) == [name]
    assert minari.load_dataset(name).spec.dataset_id == name
    folders = name.split("/")
    parents = ["/".join(folders[:depth]) for depth in range(1, len(folders))]
    assert minari.namespace.list_local_namespaces() == parents


@pytest.mark.parametrize(
    ("name", "advised"),
    [
        ("mine", "mine-v0"),
        ("my set.1-v2", "my_set_1-v2"),
        ("mine-v01", "mine-v01-v0"),
        ("lab/mine", "lab/mine-v0"),
        ("x/mine-v0", "x_/mine-v0"),
        ("data/mine-v0", "data_/mine-v0"),
        (".lab/mine-v0", "_lab/mine-v0"),
        ("first-v0/mine-v0", "mine-v0"),
    ],
)
def test_a_name_that_minari_could_not_list_is_refused_with_one_that_it_can(root, name, advised):
    plain().save(root / "first-v0")
    with pytest.raises(ValueError, match=re.escape(f"Use {root / advised}.")):
        plain().save(root / name)
    assert os.listdir(root) == ["first-v0"]
    plain().save(root / advised)
    assert minari.list_local_datasets(latest_version=True).keys() == {"first-v0", advised}


def test_minaris_root_is_known_by_default_through_a_link_and_as_the_folder_itself(root, tmp_path):
    (tmp_path / "link").symlink_to(root)
    for path in (root, tmp_path / "link/mine", "~/.minari/datasets/mine"):
        with pytest.raises(ValueError, match="among Minari's data sets"):
            plain().save(path)
    (tmp_path / "disk").mkdir()
    (root / "lab").symlink_to(tmp_path / "disk")
    plain().save(root / "lab/mine-v0")
    assert list(minari.list_local_datasets()) == ["lab/mine-v0"]


def test_minari_does_not_list_a_data_set_that_is_still_being_written(root):
    def parts():
        yield plain()
        assert len(os.listdir(root)) == 1
        assert minari.list_local_datasets() == {}

    datasets._save.save(root / "lab/mine-v0", parts(), (), allow_partial=False)
    assert os.listdir(root) == ["lab"]


def test_a_data_set_saved_outside_minaris_root_may_have_any_name(tmp_path):
    plain().save(tmp_path / "my set.1")
    assert minari.MinariDataset(tmp_path / "my set.1/data").spec.dataset_id == "my_set_1-v0"


def test_an_environment_that_metadata_names_is_copied_and_never_imported(
    root, tmp_path, monkeypatch
):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    spec = gymnasium.envs.registration.EnvSpec("Planted-v0", "planted:Env").to_json()
    about = create() / "data/metadata.json"
    about.write_text(json.dumps(json.loads(about.read_text()) | {"env_spec": spec}))
    datasets.Stream(root / "theirs-v0").save(root / "copy-v0")
    assert minari.load_dataset("copy-v0").env_spec.entry_point == "planted:Env"
