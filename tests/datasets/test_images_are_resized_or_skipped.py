"""`image_size` resizes the frames of every format alike, and a pass that counts decodes none."""

import io
import json
import tracemalloc

import av
import h5py
import jax
import lerobot_files as lerobot
import numpy as np
import pytest
import rlds_files as rlds
from helpers import bits
from PIL import Image, ImageFile

from jaxreplay import datasets

SIZE = (6, 10)
FRAMES = np.random.default_rng(0).integers(0, 256, (9, 24, 32, 3), np.uint8)
ROWS = np.arange(9.0)
REST = {"actions": ROWS, "rewards": ROWS, "timeouts": np.isin(ROWS, [2, 6, 8])}


def triangle_weights(old, new):
    """Returns [new, old]: each new pixel's weights, which reach one new pixel to either side."""
    scale = old / new
    distance = (np.arange(old) + 0.5) - (np.arange(new)[:, None] + 0.5) * scale
    weights = np.maximum(1 - abs(distance) / max(scale, 1), 0)
    return weights / weights.sum(axis=1, keepdims=True)


def assert_resized(small, full, axes=(1, 2)):
    expected = np.moveaxis(full, axes, (-2, -1))
    height, width = expected.shape[-2:]
    expected = triangle_weights(height, SIZE[0]) @ expected @ triangle_weights(width, SIZE[1]).T
    assert small.dtype == np.uint8
    np.testing.assert_allclose(small, np.moveaxis(expected, (-2, -1), axes), atol=1.01)


def encoded(frames, kind="PNG"):
    return [cell["bytes"] for cell in lerobot.pictures(frames, kind)]


def write_video(folder):
    return lerobot.write(folder, 3, codec="libx264")


def write_lerobot_images(folder):
    features = {lerobot.CAMERA: {"dtype": "image", "shape": [24, 32, 3]}}
    return lerobot.write(
        folder, 2, features=features, **{lerobot.CAMERA: lerobot.pictures(FRAMES, "PNG")}
    )


def write_rlds(folder, files=None, dtype="uint8"):
    files = files or encoded(FRAMES)
    number = rlds.tensor("float32")
    step = rlds.group(observation={"image": {"dtype": dtype}}, action=number, reward=number)
    records = [
        rlds.example({"observation": files[rows], "action": ROWS[rows], "reward": ROWS[rows]})
        for rows in (np.s_[:3], np.s_[3:6])
    ]
    rlds.write_described(folder, step, {"train": [records]})
    return folder


def write_minari_jpegs(folder):
    with h5py.File(folder / "main_data.hdf5", "w") as file:
        for number in range(2):
            episode = file.create_group(f"episode_{number}")
            episode.update(actions=[0, 1], rewards=[1.0, 2.0], terminations=[False, True])
            stored = episode.create_dataset("observations", 3, h5py.vlen_dtype(np.uint8))
            for row, jpeg in enumerate(encoded(FRAMES[number : number + 3], "JPEG")):
                stored[row] = np.frombuffer(jpeg, np.uint8)
    space = {"type": "Box", "dtype": "uint8", "shape": [24, 32, 3], "low": 0, "high": 255}
    metadata = {"total_episodes": 2, "observation_space": json.dumps(space), "env_spec": "{}"}
    (folder / "metadata.json").write_text(json.dumps(metadata))
    return folder


def write_npz(folder, obs=FRAMES):
    np.savez(folder / "log.npz", observations=obs, **REST)
    return folder / "log.npz"


def write_minari_arrays(folder):
    datasets.load(write_npz(folder)).save(folder / "minari")
    return folder / "minari"


def write_robomimic(folder):
    with h5py.File(folder / "demos.h5", "w") as file:
        for number in range(2):
            demo = file.create_group(f"data/demo_{number}")
            demo.update({"obs/camera": FRAMES[:4], "next_obs/camera": FRAMES[1:5]})
            demo.update({"obs/joints": ROWS[:4], "next_obs/joints": ROWS[1:5]})
            demo.update(actions=ROWS[:4], rewards=ROWS[:4])
    return folder / "demos.h5"


ENCODED = [write_video, write_lerobot_images, write_rlds, write_minari_jpegs]
ARRAYS = [write_npz, write_minari_arrays, write_robomimic]


@pytest.mark.parametrize("write", ENCODED + ARRAYS)
def test_frames_are_resized_with_antialiasing_and_nothing_else_changes(tmp_path, write):
    path = write(tmp_path)
    full = datasets.load(path)
    small = datasets.load(path, image_size=SIZE)
    pairs = zip(jax.tree.leaves(small.steps), jax.tree.leaves(full.steps), strict=True)
    resized = [(new, old) for new, old in pairs if bits(new) != bits(old)]
    assert len(resized) == 2  # These are the camera's `obs` and `next_obs`.
    for new, old in resized:
        assert_resized(new, old)

    stream = datasets.Stream(path, image_size=SIZE)
    streamed = jax.tree.map(lambda *pieces: np.concatenate(pieces), *[p.steps for p in stream])
    assert bits(streamed) == bits(small.steps)
    assert bits(stream.example) == bits(small.example)
    assert stream.summary() == small.summary()
    assert datasets.Stream(path).summary() == full.summary()


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((24, 32), (1, 2)),
        ((24, 32, 1), (1, 2)),
        ((24, 32, 4), (1, 2)),
        ((24, 32, 9), (1, 2)),
        ((4, 24, 32), (2, 3)),
        ((2, 24, 32, 3), (2, 3)),
        ((3, 5, 3), (1, 2)),
    ],
)
def test_grey_stacked_and_channel_first_frames_keep_their_layout(tmp_path, shape, axes):
    frames = np.random.default_rng(0).integers(0, 256, (9, *shape), np.uint8)
    steps = datasets.load(write_npz(tmp_path, frames), image_size=SIZE).steps
    assert_resized(steps.obs, frames[lerobot.NOW], axes)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((128,), "u1"), ((4, 128), "u1"), ((2, 4, 4), "f4"), ((1024, 3), "f4"), ((77, 768), "f4")],
)
def test_memories_poses_point_clouds_and_embeddings_are_no_images(tmp_path, shape, dtype):
    stream = datasets.Stream(write_npz(tmp_path, np.ones((9, *shape), dtype)), image_size=SIZE)
    assert stream.load().example.obs.shape == shape
    assert "image_size does nothing" in stream.notes[-1]


def test_depths_are_picked_and_never_blended(tmp_path):
    depth = np.random.default_rng(0).random((9, 36, 36, 1), np.float32)
    in_pngs = write_rlds(tmp_path, encoded(depth.view(np.uint8)), "float32")
    for path in (in_pngs, write_npz(tmp_path, depth)):
        obs = datasets.load(path, image_size=(12, 4)).steps.obs
        np.testing.assert_array_equal(obs[:2], depth[:2, 1::3, 4::9], strict=True)


def test_files_whose_cameras_differ_in_size_load_together_at_one_size(tmp_path):
    (tmp_path / "other").mkdir()
    paths = [write_npz(tmp_path), write_npz(tmp_path / "other", FRAMES[:, :20])]
    assert datasets.load(paths, image_size=SIZE).steps.obs.shape == (12, *SIZE, 3)


def test_the_limits_and_the_memory_follow_the_small_size(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxreplay.datasets._size_limit._BASE_BYTES", 2**20)
    monkeypatch.setattr("jaxreplay.datasets._size_limit._MAX_RATIO", 1)
    frames = np.zeros((9, 400, 400, 3), np.uint8)
    features = {lerobot.CAMERA: {"dtype": "image", "shape": [400, 400, 3]}}
    lerobot.write(
        tmp_path, 3, features=features, **{lerobot.CAMERA: lerobot.pictures(frames, "PNG")}
    )
    with pytest.raises(ValueError, match="may unpack to at most"):
        datasets.load(tmp_path)

    tracemalloc.start()
    try:
        assert datasets.load(tmp_path, image_size=SIZE).transitions == 6
        assert tracemalloc.get_traced_memory()[1] < frames[:4].nbytes  # The longest episode.
    finally:
        tracemalloc.stop()


def test_frames_that_memory_holds_only_when_small_are_read(tmp_path):
    huge = {lerobot.CAMERA: {"dtype": "video", "shape": [3, 10**6, 10**6]}}
    lerobot.write(tmp_path, 3, codec="libx264", features=huge)
    assert datasets.load(tmp_path, image_size=SIZE).transitions == 6


def test_one_frame_that_is_too_large_to_unpack_is_refused_at_any_size(tmp_path):
    Image.new("1", (20_000, 20_000)).save(saved := io.BytesIO(), "PNG")
    write_rlds(tmp_path, [saved.getvalue()[:100]] * 6)
    with pytest.raises(ValueError, match=r"\(20000, 20000\), it would unpack to 400,0"):
        datasets.load(tmp_path, image_size=SIZE)


@pytest.mark.parametrize(("size", "keeps_environment"), [(SIZE, False), ((24, 32), True)])
def test_a_copy_of_minari_names_its_environment_only_at_its_own_size(
    tmp_path, size, keeps_environment
):
    stream = datasets.Stream(write_minari_jpegs(tmp_path), image_size=size)
    stream.save(tmp_path / "copy")
    metadata = json.loads((tmp_path / "copy/data/metadata.json").read_text())
    assert ("env_spec" in metadata) == keeps_environment
    assert bits(datasets.load(tmp_path / "copy").steps) == bits(stream.load().steps)


@pytest.mark.parametrize("size", [64, (64,), (64, 0), (64, 1.5), "64", (64, 64, 3)])
def test_a_size_must_be_a_height_and_a_width(size):
    with pytest.raises(ValueError, match="image_size"):
        datasets.Stream("unread.npz", image_size=size)


@pytest.fixture
def decoded(monkeypatch):
    """Gains an entry for each image that Pillow decodes, and for each frame of a video."""
    calls = []
    load_image = ImageFile.ImageFile.load
    open_video = av.open

    def load(image):
        if image.tile:  # Pillow empties this once it has the pixels.
            calls.append("image")
        return load_image(image)

    class Container:
        def __init__(self, container):
            self._container = container

        def __getattr__(self, name):
            return getattr(self._container, name)

        def __enter__(self):
            return self

        def __exit__(self, *error):
            self._container.close()

        def decode(self, stream):
            for frame in self._container.decode(stream):
                calls.append("frame")
                yield frame

    monkeypatch.setattr(ImageFile.ImageFile, "load", load)
    monkeypatch.setattr(av, "open", lambda *args, **more: Container(open_video(*args, **more)))
    return calls


@pytest.mark.parametrize("size", [None, SIZE])
@pytest.mark.parametrize("write", ENCODED)
def test_counts_statistics_and_a_holdout_decode_nothing(tmp_path, decoded, write, size):
    stream = datasets.Stream(write(tmp_path), image_size=size)
    summary = stream.summary()
    stream.statistics()
    train, _ = stream.holdout(0.5)
    assert train.summary()["fields"] == summary["fields"]
    assert not stream.texts
    assert not decoded

    assert stream.load().summary() == summary
    assert len(decoded) >= summary["steps"]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_grey_and_depth_images_of_rlds_are_counted_with_their_channel(tmp_path, decoded, dtype):
    frames = np.ones((6, 32, 40, 1), dtype)
    stored = frames.view(np.uint8) if dtype == "float32" else frames[..., 0]
    stream = datasets.Stream(write_rlds(tmp_path, encoded(stored), dtype))
    assert stream.summary()["fields"]["obs"] == f"{dtype}[32, 40, 1]"
    assert stream.statistics()["obs"] is None
    assert not decoded
    assert stream.load().statistics()["obs"] is None


def test_a_last_row_is_a_copy_or_not_alike_with_and_without_its_pixels(tmp_path):
    rows = np.float32([0, 1, 2, 3, 4, 5, 5, 7, 8])
    columns = dict.fromkeys(["observation.state", "action", "next.reward"], rows)
    stream = datasets.Stream(lerobot.write(tmp_path, 3, codec="libx264", **columns))
    assert stream.summary() == stream.load().summary()
    assert stream.load().returns.tolist() == [3, 3 + 4 + 5, 15]


@pytest.mark.parametrize("write", ENCODED)
def test_an_example_decodes_only_the_first_episode(tmp_path, decoded, write):
    assert datasets.Stream(write(tmp_path)).example.reward.shape == ()
    assert len(decoded) == 3
