"""Text among the extras becomes indices into `texts`, which mean the same wherever they are met."""

import dataclasses
import json
import re
from pathlib import Path

import h5py
import lerobot_files as lerobot
import numpy as np
import pyarrow as pa
import pytest
import rlds_files as rlds
from helpers import bits

import jaxreplay as jxr
from jaxreplay import datasets

SHARED = Path(__file__).parents[3] / "shared" / "data"
TASK = {"extras": ["task"]}
TASKS = ["öffne die Tür", "push, then pull", "", "3"]


def texts_of_steps(episodes, name="task"):
    indices = episodes.steps.extras[name]
    assert indices.dtype == np.int32
    return [episodes.texts[name][index] for index in indices]


def write_table(path, tasks):
    """Each row is a terminated episode."""
    rows = np.arange(float(len(tasks)))
    columns = {"obs": rows, "action": rows, "reward": rows, "terminated": rows >= 0}
    match path.suffix:
        case ".npz":
            np.savez(path, **columns, task=tasks)
        case ".h5":
            with h5py.File(path, "w") as file:
                file.update(columns, task=np.array(tasks, h5py.string_dtype()))
        case ".parquet":
            lerobot.write_table(path, pa.table(columns | {"task": tasks}))
        case ".categories":
            categories = pa.array(tasks).dictionary_encode()
            lerobot.write_table(path, pa.table(columns | {"task": categories}))
        case ".csv":
            lines = [f'{row},{row},{row},1,"{task}"\n' for row, task in enumerate(tasks)]
            path.write_text("obs,action,reward,terminated,task\n" + "".join(lines), "utf-8")
    return path


def write_lerobot(folder, version, tasks, indices=(2, 0, 1), text_column="__index_level_0__"):
    """The tasks are listed last to first, and episode i has the task `indices[i]`."""
    lerobot.write(folder, version, task_index=np.repeat(indices, lerobot.LENGTHS))
    listed = list(enumerate(tasks))[::-1]
    if version == 2:
        lines = [json.dumps({"task_index": index, "task": task}) for index, task in listed]
        (folder / "meta/tasks.jsonl").write_text("\n".join(lines))
    else:
        rows = [{"task_index": index, text_column: task} for index, task in listed]
        lerobot.write_table(folder / "meta/tasks.parquet", pa.Table.from_pylist(rows))
    return folder


@pytest.mark.parametrize("kind", ["npz", "h5", "parquet", "categories", "csv"])
def test_a_tables_text_is_numbered_in_the_order_in_which_it_appears(tmp_path, kind):
    episodes = datasets.load(write_table(tmp_path / f"log.{kind}", TASKS * 2), fields=TASK)
    assert texts_of_steps(episodes) == TASKS * 2
    assert episodes.texts == {"task": TASKS}


@pytest.mark.parametrize("cells", [["1", "2", "x"], ["[1]", "[2]", "[x"], ["1 kg", "2 kg", "3 kg"]])
def test_a_csv_column_of_numbers_with_bad_cells_does_not_pass_for_text(tmp_path, cells):
    with pytest.raises(ValueError, match=r"line \d"):
        datasets.load(write_table(tmp_path / "log.csv", cells), fields=TASK)


@pytest.mark.parametrize("cells", [["1", "0"], ["True", "False"], ["[1]", "[0]"]])
def test_numbers_flags_and_lists_in_csv_stay_numbers(tmp_path, cells):
    episodes = datasets.load(write_table(tmp_path / "log.csv", cells), fields=TASK)
    assert (episodes.steps.extras["task"].ravel().tolist(), episodes.texts) == ([1, 0], {})


@pytest.mark.parametrize(("version", "column"), [(2, ""), (3, "__index_level_0__"), (3, "task")])
def test_lerobots_task_keeps_the_data_sets_own_indices(tmp_path, version, column):
    episodes = datasets.load(
        write_lerobot(tmp_path, version, TASKS, text_column=column), fields=TASK
    )
    assert episodes.texts == {"task": TASKS}
    assert episodes.steps.extras["task"].tolist() == [2, 2, 0, 0, 0, 1]
    assert episodes.steps.obs.keys() == {"state"}


def test_a_lerobot_feature_of_text_is_read_only_as_an_extra(tmp_path):
    name = "observation.note"
    features = {name: {"dtype": "string", "shape": [1]}}
    lerobot.write(tmp_path, 3, features=features, **{name: list("abcabcabc")})
    assert texts_of_steps(datasets.load(tmp_path, fields={"extras": name}), name) == list("ababcb")
    assert datasets.load(tmp_path).steps.obs.keys() == {"state"}
    with pytest.raises(ValueError, match=f"{name} is text, which only the extras can hold"):
        datasets.load(tmp_path, fields=["state", name])


def test_nested_text_of_rlds_goes_by_its_path(tmp_path):
    changed = {"observation/task": ["é".encode(), b"", b"lift"]}
    rlds.write(tmp_path, train=[[rlds.record(0), rlds.record(3, **changed)]])
    episodes = datasets.load(tmp_path, fields={"extras": ["observation/task"]})
    assert episodes.texts == {"observation/task": ["lift", "é", ""]}
    assert episodes.steps.extras["observation"]["task"].tolist() == [0, 0, 1, 2]


def test_robomimic_and_your_own_arrays_may_have_text(tmp_path):
    columns = {"obs": [0.0, 1.0, 2.0], "action": [0, 1, 0], "reward": [1, 1, 1]}
    own = datasets.Episodes.from_arrays(**columns, extras={"task": ["b", "a", "b"]})
    with h5py.File(tmp_path / "demos.h5", "w") as file:
        demo = file.create_group("data/demo_0")
        demo.update(obs=[0, 1, 2], actions=[0, 1, 0], rewards=[1, 1, 1], task=[b"b", b"a", b"b"])
    demos = datasets.load(tmp_path / "demos.h5", fields=TASK)
    assert texts_of_steps(own) == texts_of_steps(demos) == ["b", "a"]


@pytest.fixture
def folders(tmp_path):
    """Two data sets, which share a task under different indices."""
    first = write_lerobot(tmp_path / "first", 2, ["a", "b", "c"])
    return [first, write_lerobot(tmp_path / "second", 3, ["d", "a", "e"])]


EXPECTED = list("ccaaab" + "eeddda")


def test_indices_mean_the_same_across_files_parts_and_the_halves_of_a_holdout(folders):
    episodes = datasets.load(folders, fields=TASK)
    assert texts_of_steps(episodes) == EXPECTED
    assert datasets.Stream(folders, fields=TASK).texts == episodes.texts == {"task": list("abcde")}
    stream = datasets.Stream(folders, fields=TASK)
    assert [text for part in stream for text in texts_of_steps(part)] == EXPECTED
    assert stream.summary() == episodes.summary()

    streamed_halves = datasets.Stream(folders, fields=TASK).holdout(0.5)
    for half, streamed in zip(episodes.holdout(0.5), streamed_halves, strict=True):
        assert half.texts == streamed.texts == episodes.texts
        assert bits(streamed.load().steps) == bits(half.steps)


@pytest.mark.parametrize("read", [datasets.load, datasets.Stream])
def test_a_saved_copy_reads_back_with_the_same_indices_and_texts(folders, tmp_path, read):
    read(folders, fields=TASK).save(tmp_path / "copy")
    episodes = datasets.load(folders, fields=TASK)
    copy = datasets.load(tmp_path / "copy")
    assert (bits(copy.steps), copy.texts) == (bits(episodes.steps), episodes.texts)


def test_copies_that_were_saved_apart_load_and_copy_together(folders, tmp_path):
    copies = [tmp_path / "first-v0", tmp_path / "second-v0"]
    for folder, copy in zip(folders, copies, strict=True):
        datasets.Stream(folder, fields=TASK).save(copy)
    datasets.Stream(copies).save(tmp_path / "both")
    assert texts_of_steps(datasets.load(copies)) == EXPECTED
    assert texts_of_steps(datasets.load(tmp_path / "both")) == EXPECTED


@pytest.mark.usefixtures("quick_compile")
def test_a_rows_source_tells_which_list_of_a_mix_has_its_text(tmp_path):
    lists = [["a", "b"], ["c", "a"]]
    paths = [write_table(tmp_path / f"{i}.npz", tasks) for i, tasks in enumerate(lists)]
    streams = [datasets.Stream(path, fields=TASK) for path in paths]
    replay = jxr.Stateful(jxr.Mixed([jxr.uniform(2)] * 2), (streams[0].example,) * 2)
    for source, stream in enumerate(streams):
        stream.fill(replay, source=source)
    batch = replay.sample(16)
    columns = np.array([batch.source, batch.data.extras["task"], batch.data.obs], int)
    for source, index, row in columns.T:
        assert streams[source].texts["task"][index] == lists[source][row]


def test_indices_without_a_text_are_not_saved(folders, tmp_path):
    episodes = dataclasses.replace(datasets.load(folders, fields=TASK), texts={"task": ["a"]})
    with pytest.raises(ValueError, match=re.escape("task[0] is 2, but there are only 1 texts")):
        episodes.save(tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


def test_text_in_one_file_does_not_mix_with_numbers_in_another(tmp_path):
    paths = [write_table(tmp_path / "a.npz", ["x"]), write_table(tmp_path / "b.npz", [0])]
    with pytest.raises(ValueError, match=r"b\.npz: task holds text in some files"):
        datasets.load(paths, fields=TASK)


def test_bytes_that_are_not_utf_8_are_named_by_their_row(tmp_path):
    with pytest.raises(ValueError, match=re.escape("task[1] is not text in UTF-8")):
        datasets.load(write_table(tmp_path / "log.npz", [b"a", b"\xff"]), fields=TASK)


@lerobot.versions
def test_a_task_that_is_not_listed_matters_only_when_it_is_picked(tmp_path, version):
    write_lerobot(tmp_path, version, ["a", "b"])
    with pytest.raises(ValueError, match=re.escape("episode 0/task_index[0] is 2, but its meta")):
        datasets.load(tmp_path, fields=TASK)
    next(tmp_path.glob("meta/tasks.*")).unlink()
    with pytest.raises(ValueError, match="it lacks meta/tasks"):
        datasets.load(tmp_path, fields=TASK)
    assert datasets.load(tmp_path).texts == {}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # They are partial, and lack rewards.
@pytest.mark.parametrize(
    ("name", "task", "rows"),
    [
        ("g1-bottle-first10-v2.1", "Pick up the yellow bottle on the table.", 4236),
        ("apple-storage-v3", "place the apple in the plate", 899),
    ],
)
def test_real_lerobot_data_has_its_task_on_every_row(name, task, rows):
    path = SHARED / "lerobot" / name
    if not path.exists():
        pytest.skip("../shared/data is absent")
    assert texts_of_steps(datasets.load(path, fields=TASK, keep_last_row=True)) == [task] * rows
