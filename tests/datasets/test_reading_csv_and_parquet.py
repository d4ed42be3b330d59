"""Transitions in CSV and Parquet, under the names and in the forms that people save them."""

import gzip
import io
import re
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from jaxreplay import datasets

CLEAN = """\
episode,step,obs_0,obs_1,action,reward,terminated
a,0,0.5,-1.0,1,1.0,False
a,1,1.5,1234.5,0,2.0,True
b,0,2.5,-3.0,0,3.0,False
b,1,3.5,-4.0,1,4.0,False
"""
OBS = [[0.5, -1], [1.5, 1234.5], [2.5, -3], [3.5, -4]]
REST = {"action": [1, 0, 0, 1], "reward": [1.0, 2, 3, 4], "terminated": [False, True, False, False]}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(content, **options):
    if isinstance(content, dict):
        pyarrow.parquet.write_table(pa.table(content), "log", row_group_size=3)
    else:
        Path("log").write_bytes(content if isinstance(content, bytes) else content.encode())
    return datasets.load("log", **options)


def assert_is_the_log(episodes):
    steps = episodes.steps
    np.testing.assert_array_equal(steps.obs, np.float32(OBS[:3]), strict=True)
    assert steps.next_obs.tolist() == [OBS[1], OBS[1], OBS[3]]
    np.testing.assert_array_equal(steps.action, np.int32([1, 0, 0]), strict=True)
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([0, 1, 0], [0, 0, 1])
    assert (episodes.rows, episodes.returns.tolist()) == (4, [3, 7])


def with_lists(spell):
    rows = zip(map(spell, OBS), *REST.values(), strict=True)
    return "state,action,reward,terminal\n" + "".join('"{}",{},{},{}\n'.format(*r) for r in rows)


def zipped(name, text):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(zipfile.ZipInfo(name), text)
    return content.getvalue()


FORMS = {
    "clean": CLEAN,
    "excel": "\ufeffsep=,\r\n" + CLEAN.replace("\n", ",\r\n").replace("True", "TRUE") + ",,,\r\n",
    "utf-16": CLEAN.encode("utf-16"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", ", "),
    "decimal commas": EUROPEAN.replace("1234", "1\xa0234"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "title": "Run 7, Tuesday\n\n" + CLEAN.replace("obs_", "Obs "),
    "savetxt": "# " + CLEAN.replace(",1,1.0,", ",1.000e+00,1.0,"),
    "index": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "appended": CLEAN.replace("b,0", CLEAN.splitlines()[0] + "\nb,0"),
    "lists": with_lists(str),
    "tuples": with_lists(tuple),
    "arrays": with_lists(np.array),
    "reprs of arrays": with_lists(lambda row: repr(np.float32(row))),
    "numpy scalars": with_lists(lambda row: list(np.float32(row))),
    "parquet lists": REST | {"observations": OBS},
    "parquet columns": REST
    | {"s": list("wxyz"), "obs_10": [r[1] for r in OBS], "obs_2": [r[0] for r in OBS]},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_reads_like_the_clean_one(form):
    assert_is_the_log(load(FORMS[form]))


def test_a_gzipped_table_is_unpacked():
    Path("log.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    assert_is_the_log(datasets.load("log.csv.gz"))


def test_fields_names_the_columns_of_any_role():
    text = "run,i,x,v,push,gain,fell\n" + CLEAN.partition("\n")[2]
    roles = {"obs": ["x", "v"], "action": "push", "reward": "gain", "terminated": "fell"}
    assert_is_the_log(load(text, fields=roles))
    with pytest.raises(ValueError, match=r"lacks observations, actions, terminals\. It has run, i"):
        load(text)
    with pytest.raises(ValueError, match="fields has the role 'state', but the roles are obs, "):
        load(text, fields={"state": "x"})


def test_transitions_with_next_observations_may_be_shuffled():
    text = "step,obs_x,obs_v,next_obs_v,next_obs_x,action,reward,terminal\n"
    steps = load(text + "1,2,20,30,3,0.5,1,1\n0,1,10,20,2,0.5,1,0\n").steps
    assert (steps.obs.tolist(), steps.next_obs.tolist()) == ([[2, 20], [1, 10]], [[3, 30], [2, 20]])
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([1, 0], [0, 1])


def test_a_struct_is_a_dict_of_observations_from_which_fields_picks():
    table = REST | {"obs": [{"x": x, "pair": [x, v]} for x, v in OBS]}
    assert load(table).steps.obs["pair"].tolist() == OBS[:3]
    assert {k: v.tolist() for k, v in load(table, fields="x").steps.obs.items()} == {
        "x": [0.5, 1.5, 2.5]
    }


def test_episodes_may_be_told_by_a_name_or_by_their_length_alone():
    table = {"obs": [0.0, 1, 2, 3], "action": [0] * 4, "reward": [1.0] * 4}
    assert load(table | {"episode": list("aabb")}).steps.obs.tolist() == [0, 2]
    assert load(table, time_limit=2).steps.obs.tolist() == [0, 2]
    with pytest.raises(ValueError, match=r"lacks terminals.*or give the episodes' length"):
        load(table)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("2.5", "n/a"), "line 4: 'obs_0' is 'n/a', but it must be a number"),
        (CLEAN.replace("2.5", "(2.5)"), "line 4: 'obs_0' is '(2.5)', but it must be a number"),
        (CLEAN.replace("2.5", ""), "line 4: 'obs_0' is missing"),
        ("\n" + CLEAN.replace("3.0,F", "nan,F"), "line 5: reward is nan"),
        (CLEAN.replace("2.5", "2,5"), "line 4: it has 8 fields, but the header has 7"),
        (CLEAN[:-12], "line 5: it has 5 fields"),
        (
            CLEAN.replace("2.0,", '"2,000",').replace(".0,", ","),
            "line 3: 'reward' is '2,000', where",
        ),
        (
            EUROPEAN.replace("2,0;", "2.000;").replace(",0;", ";"),
            "line 3: 'reward' is '2.000', where",
        ),
        (CLEAN.replace("b,1", "b,-1"), "line 5: step is -1.0, but it must rise within an episode"),
        (
            "episode,obs,action,reward\n" + "a,0,0,0\na,1,0,0\nb,2,0,0\nb,3,0,0\n" * 2,
            "line 6: episode goes back to an",
        ),
        (CLEAN.replace("step", "reward"), "it has both reward and reward"),
        (
            with_lists(lambda row: row * (1 + (row[0] > 2))),
            "line 4: 'state' is '[2.5, -3, 2.5, -3]', which has shape (4,), but",
        ),
        (CLEAN.encode("utf-16-le"), "nor CSV in UTF-8"),
        (zipped("log.csv", CLEAN), "a ZIP archive with no NumPy arrays. Unpack it"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Fetch it with git lfs pull"),
        (REST | {"obs": [*OBS[:3], [1.0, None]]}, "obs[3, 1] is missing"),
        (REST | {"obs": [*OBS[:3], [1.0]]}, "obs[3] has shape (1,), but obs[0] has (2,)"),
        (REST | {"obs": list("wxyz")}, "obs must hold numbers"),
    ],
    ids=range(18),
)
def test_a_bad_or_ambiguous_table_gets_an_error_of_one_line_with_its_place(content, message):
    with pytest.raises(ValueError, match=rf"^log: .*{re.escape(message)}.*$"):
        load(content)
