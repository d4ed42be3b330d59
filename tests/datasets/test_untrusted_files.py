"""HDF5 and NPZ files give only values that they hold, and cannot unpack to any size."""

import io
import os
import re
import zipfile

import h5py
import numpy as np
import pytest

from jaxreplay import datasets

OBS = np.arange(6.0).reshape(3, 2)
TABLE = {"actions": [0, 1, 0], "rewards": [1, 2, 3], "terminals": [0, 0, 1]}
D3RLPY = {"actions_0": [0, 1, 0], "rewards_0": [1, 2, 3], "terminated_0": True}
MINARI = {"actions": [0, 1], "rewards": [1, 2], "terminations": [0, 1]}
# For each HDF5 reader, where it looks for observations, and the rest of its file.
LAYOUTS = {
    "observations": TABLE,
    "observations_0": D3RLPY | {"num_episodes": 1, "columns": ["observations"]},
    "episode_0/observations": {f"episode_0/{name}": column for name, column in MINARI.items()},
}


@pytest.fixture(autouse=True)
def _beside_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with h5py.File("other.h5", "w") as file:
        file["group/values"] = OBS
    OBS.tofile("other.bin")


def load_hdf5(name, make, **changes):
    with h5py.File("log.h5", "w") as file:
        file.update(LAYOUTS[name] | changes)
        make(file, name)
    return datasets.load("log.h5")


def entries(value, **others):
    return lambda file, name: file.update({name: value} | others)


def declared(shape, **options):
    return lambda file, name: file.create_dataset(name, shape, float, **options)


def virtual(source_file, source_name=None):
    def make(file, name):
        layout = h5py.VirtualLayout(OBS.shape, float)
        layout[:] = h5py.VirtualSource(source_file, source_name or name, OBS.shape)
        file.create_virtual_dataset(name, layout)

    return make


def half_written(file, name):
    file.create_dataset(name, OBS.shape, float, chunks=(1, 2), compression="gzip")[:2] = OBS[:2]


def holds_itself(file, name):
    file[f"{name}/again"] = file.create_group(name)


def doubles_at_each_level(file, name):
    group = file.create_group(name)
    for _ in range(28):
        group["right"] = group.create_group("left")
        group = group["left"]


def unknown_filter(file, name):
    options = {"chunks": OBS.shape, "compression": 32015, "allow_unknown_filter": True}
    file.create_dataset(name, OBS.shape, float, **options).id.write_direct_chunk((0, 0), b"x")


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (virtual("gone.h5"), "is a virtual data set"),
        (virtual("."), "is a virtual data set"),
        (virtual("other.h5", "group/values"), "is a virtual data set"),
        (entries(h5py.ExternalLink("other.h5", "group/values")), "link to another file, other.h5"),
        (
            entries(h5py.SoftLink("/out/values"), out=h5py.ExternalLink("other.h5", "group")),
            "link to another file, other.h5",
        ),
        (declared(OBS.shape, external="other.bin"), "is stored in another file, other.bin"),
        (entries(h5py.SoftLink("/loop"), loop=h5py.SoftLink("/loop")), "is behind a loop"),
        (entries(h5py.SoftLink("/gone")), "is missing, and a soft link leads to it"),
        (holds_itself, "is a link to the group"),
        (doubles_at_each_level, "is a link to the group"),
        (lambda file, name: file.create_group(name + "/in" * 40), "more than 32 groups deep"),
        (declared(OBS.shape), "its values were never written"),
        (half_written, "1 of its 3 chunks were never written"),
        (declared((10**6, 10**6), chunks=(1, 10)), "would unpack to 8,000,000,000,"),
        (declared((3, 2), chunks=(2**25, 2), maxshape=(None, 2)), "would unpack to 536,870,9"),
        (declared((10**12, 0)), "may unpack to at most"),
        (entries(h5py.Empty(float)), "has no shape"),
        (entries(np.dtype(float)), "is a type's definition"),
        (unknown_filter, "HDF5 filter 32015"),
    ],
)
def test_every_hdf5_reader_refuses_values_that_the_file_does_not_hold(name, make, message):
    with pytest.raises(ValueError, match=rf"log\.h5: .*{name}.*{re.escape(message)}"):
        load_hdf5(name, make)


@pytest.mark.parametrize("name", LAYOUTS)
def test_soft_links_are_followed_and_columns_that_are_not_read_may_point_anywhere(name):
    links = {
        "a/b": h5py.SoftLink("./c"),
        "a/c/values": OBS,
        "infos": h5py.ExternalLink("gone", "/"),
    }
    episodes = load_hdf5(name, entries(h5py.SoftLink("/a/b/values"), **links))
    np.testing.assert_array_equal(episodes.steps.obs[:2], OBS[:2])


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("observations_0", {"num_episodes": np.inf}, "num_episodes[0] is inf"),
        ("observations_0", {"num_episodes": [1, 1]}, "num_episodes has shape (2,)"),
        ("observations_0", {"num_episodes": 2**31 - 1}, "it lacks actions_1"),
        ("observations_0", {"actions_1": [0]}, "num_episodes is 1, but it also has actions_1"),
        ("observations", {"discrete_action": "False"}, "discrete_action must hold numbers"),
        ("episode_0/observations", {"episode_1": [0]}, "episode_1 lacks observations"),
    ],
)
def test_a_malformed_hdf5_entry_is_named_in_the_error(name, changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load_hdf5(name, entries(OBS), **changes)


def load_npz(header, payload=b""):
    np.savez("log.npz", **TABLE)
    with zipfile.ZipFile("log.npz", "a") as archive:
        archive.writestr("observations.npy", header + payload)
    return datasets.load("log.npz")


def header(shape):
    fields = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), fields)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (header((10**6, 10**6)), "would unpack to 8,000,000,000,"),
        (header((10**30, 0)), "may unpack to at most"),
        (header((3, 3)), "it declares float64[3, 3], but holds 48 bytes"),
        (header((3, 1)), "it declares float64[3, 1], but holds 48 bytes"),
        (header((3, 2)).replace(b"}", b"("), "damaged"),
        (b"text", "observations is damaged, or is no NumPy array"),
    ],
)
def test_an_npz_member_must_hold_what_its_header_declares(start, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load_npz(start, OBS.tobytes())


@pytest.mark.parametrize("suffix", ["h5", "npz"])
def test_the_best_that_gzip_can_pack_is_within_the_size_limit(monkeypatch, suffix):
    monkeypatch.setattr("jaxreplay.datasets._size_limit._BASE_BYTES", 0)
    black = np.zeros((3, 2048, 4096), np.uint8)
    np.savez_compressed("log.npz", observations=black, **TABLE)
    with h5py.File("log.h5", "w") as file:
        file.update(TABLE)
        file.create_dataset("observations", data=black, chunks=black.shape, compression=9)
    assert black.nbytes / os.path.getsize(f"log.{suffix}") > 700
    assert datasets.load(f"log.{suffix}").steps.obs.shape == black.shape


def test_many_names_for_one_array_count_against_the_size_limit_together(monkeypatch):
    def make(file, name):
        array = file.create_dataset("array", data=np.zeros((3, 2**17)), compression="gzip")
        file.update({f"{name}/{i}": array for i in range(100)})

    monkeypatch.setattr("jaxreplay.datasets._size_limit._BASE_BYTES", 0)
    with pytest.raises(ValueError, match="may unpack to at most"):
        load_hdf5("observations", make)


def test_a_pipe_is_refused_and_not_waited_for():
    os.mkfifo("log.h5")
    with pytest.raises(ValueError, match="this is a pipe or a device"):
        datasets.load("log.h5")
