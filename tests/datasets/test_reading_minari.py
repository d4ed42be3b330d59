"""Minari's spaces come back with their shapes, and a malformed folder is refused with its cause."""

import io
import json
import re

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from PIL import Image

from jaxreplay import datasets

REST = {"actions": [0, 1, 0], "rewards": [1.0, 2, 0], "terminations": [False, True, False]}
FRAMES = np.uint8([0, 128, 255])[:, None, None, None] * np.ones((32, 40, 3), np.uint8)


def box(*shape):
    return {"type": "Box", "shape": shape}


def flattened(values):
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values[0].size)


def jpeg(frame, declared_side=None):
    Image.fromarray(frame).save(saved := io.BytesIO(), "JPEG")
    data = bytearray(saved.getvalue())
    if declared_side:
        at = data.index(b"\xff\xc0") + 5
        data[at : at + 4] = declared_side.to_bytes(2, "big") * 2
    return bytes(data)


def as_vectors(files):
    return np.array([np.frombuffer(file.ljust(800, b"\0"), np.uint8) for file in files])


@pytest.fixture
def write(tmp_path):
    """Writes a data set of one episode."""

    def write(observations, space=None, kind="arrow", rest=REST, **metadata):
        (tmp_path / "0").mkdir()
        if kind == "hdf5":
            with h5py.File(tmp_path / "main_data.hdf5", "w") as file:
                file.update({f"episode_0/{name}": column[:-1] for name, column in rest.items()})
                file["episode_0/observations"] = observations
        else:
            save = pa.parquet.write_table if kind == "parquet" else pa.feather.write_feather
            table = pa.table({"observations": observations} | rest)
            save(table, tmp_path / f"0/part-0.{kind}", compression="zstd")
        described = {"data_format": kind, "observation_space": space and json.dumps(space)}
        (tmp_path / "metadata.json").write_text(json.dumps(described | metadata))
        return tmp_path

    return write


@pytest.mark.parametrize("kind", ["arrow", "parquet"])
@pytest.mark.parametrize(
    ("space", "shape"),
    [
        ({"type": "MultiDiscrete", "nvec": [[2, 2, 2], [2, 2, 2]]}, (2, 3)),
        ({"type": "MultiBinary", "n": [3, 2]}, (3, 2)),
        ({"type": "MultiBinary", "n": 6}, (6,)),
        (box(), ()),
    ],
)
def test_a_flattened_space_gets_its_shape_back(write, kind, space, shape):
    values = np.random.default_rng(0).integers(2, size=(3, *shape), dtype=np.int8)
    stored = pa.StructArray.from_arrays([flattened(values)], ["0"])
    rest = REST | {"actions": flattened(values)}
    in_tuple = {"type": "Tuple", "subspaces": [space]}
    steps = datasets.load(write(stored, in_tuple, kind, rest, action_space=json.dumps(space))).steps
    np.testing.assert_array_equal(steps.next_obs[0], values[1:], strict=True)
    np.testing.assert_array_equal(steps.action, values[:-1], strict=True)


@pytest.mark.parametrize("space", [box(32, 40, 3), None])
@pytest.mark.parametrize(
    ("kind", "store"),
    [
        ("arrow", pa.array),
        ("parquet", pa.array),
        ("arrow", lambda files: flattened(as_vectors(files))),
        ("arrow", lambda files: pa.array([np.frombuffer(file, np.uint8) for file in files])),
        ("hdf5", as_vectors),
        ("hdf5", lambda files: as_vectors([file[:2] + file[20:] for file in files])),  # No JFIF.
    ],
)
def test_jpeg_frames_are_decoded_however_their_bytes_are_held(write, kind, store, space):
    steps = datasets.load(write(store([jpeg(frame) for frame in FRAMES]), space, kind)).steps
    np.testing.assert_array_equal(steps.next_obs, FRAMES[1:], strict=True)


@pytest.mark.parametrize("kind", ["hdf5", "arrow"])
def test_a_space_of_byte_vectors_is_not_taken_for_images(write, kind):
    vectors = as_vectors(map(jpeg, FRAMES))
    path = write(vectors if kind == "hdf5" else flattened(vectors), box(800), kind)
    np.testing.assert_array_equal(datasets.load(path).steps.next_obs, vectors[1:], strict=True)


GOOD = jpeg(FRAMES[0])


@pytest.mark.parametrize(
    ("observations", "options", "message"),
    [
        ([[1], [2, 3], [4, 5, 6]], {}, "observations has rows of different shapes"),
        ([[1, 2, 3], None, [4, 5, 6]], {}, "observations[1] is missing"),
        ([{"x": 1}, {"x": None}, {"x": 2}], {}, "observations/x[1] is missing"),
        ([[{"x": 1}]] * 3, {}, "observations must hold numbers"),
        ([[1, 2, 3]] * 3, {"space": box(2, 2)}, "rows of shape (3,), but its space has (2, 2)"),
        ([GOOD] * 3, {"space": box(40, 32, 3)}, "(32, 40, 3), but its space has (40, 32, 3)"),
        ([GOOD, GOOD, GOOD[:-30]], {}, "observations[2] is a damaged JPEG"),
        ([GOOD, b"GIF89a", GOOD], {}, "observations[1] is a damaged JPEG"),
        ([GOOD, jpeg(FRAMES[0], 60_000), GOOD], {}, "observations[1] has shape (60000, 60000, 3)"),
        ([jpeg(FRAMES[0], 60_000)] * 3, {}, "(60000, 60000, 3), it would unpack to 32,400,0"),
        ([jpeg(FRAMES[0], 7000)] * 3, {}, "may unpack to at most"),
        ([1, 2, 3], {"observation_space": "[]"}, "observation_space in metadata.json is not a"),
        ([1, 2, 3], {"action_space": {"type": "Box"}}, "action_space in metadata.json is not a"),
        ([1, 2, 3], {"space": {"type": "Tuple", "subspaces": [1]}}, "is not a space"),
        ([1, 2, 3], {"data_format": "zarr"}, "its data_format is 'zarr'"),
        ([1, 2, 3], {"data_format": "hdf5"}, "it lacks main_data.hdf5"),
        ([1], {"rest": {name: column[:1] for name, column in REST.items()}}, "has no rows"),
    ],
)
def test_a_malformed_folder_is_refused_with_its_cause(write, observations, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        datasets.load(write(observations, **options))


@pytest.mark.parametrize("kind", ["arrow", "parquet"])
@pytest.mark.parametrize("store", [flattened, list])
def test_a_small_table_cannot_unpack_to_any_size(write, monkeypatch, kind, store):
    path = write(store(np.zeros((3, 2**20))), kind=kind)
    assert datasets.load(path).steps.obs.shape == (2, 2**20)
    monkeypatch.setattr("jaxreplay.datasets._size_limit._BASE_BYTES", 0)
    with pytest.raises(ValueError, match=r"with episode 0 it would unpack to 25,\d{3},\d{3} bytes"):
        datasets.load(path)


def test_rows_that_take_no_space_are_counted_before_they_are_read(write):
    path = write([1, 2, 3])
    batch = pa.record_batch([pa.Array.from_buffers(pa.null(), 10**9, [None])], ["rewards"])
    with pa.ipc.new_file(path / "0/part-0.arrow", batch.schema) as file:
        file.write(batch)
    with pytest.raises(ValueError, match="would unpack to 4,000,000,000 bytes"):
        datasets.load(path)


@pytest.mark.parametrize("kind", ["arrow", "parquet"])
def test_a_table_cut_short_names_its_episode(write, kind):
    file = write([1, 2, 3], kind=kind) / f"0/part-0.{kind}"
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ValueError, match="episode 0 cannot be read"):
        datasets.load(file.parents[1])
