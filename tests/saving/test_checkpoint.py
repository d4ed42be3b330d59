"""What a checkpoint keeps, and what it says when it cannot. The law suites also save and load."""

import asyncio
import errno
import json
import resource
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import saved_states
from any_jax import since
from helpers import KEY, bits, counts, filled, held, keys
from saved_states import CASES, FILLS, as_bytes, compiled, fill, go_on

import jaxreplay as jxr
from jaxreplay import saving

quickly = pytest.mark.usefixtures("quick_compile")

BUFFER, EXAMPLE = jxr.prioritized(4), {"obs": np.zeros(3), "reward": 0.0}
MANIFEST = "jaxreplay-checkpoint.json"


def state_of(n):
    return BUFFER.add(BUFFER.init(EXAMPLE), {"obs": np.full((5, 3), n), "reward": np.arange(5)})


@pytest.fixture
def path(tmp_path, quick_compile):
    jxr.save(tmp_path / "saved", BUFFER, state_of(1), extras={"step": 1, "w": np.ones(2)})
    return tmp_path / "saved"


def loaded(path):
    return BUFFER.contents(jxr.load(path, BUFFER, EXAMPLE)).data["obs"][0, 0]


@pytest.mark.slow
@quickly
def test_a_new_process_goes_on_bit_for_bit_with_the_old_ids_and_counts(tmp_path):
    expected = {}
    for name, (buffer, _) in CASES.items():
        make, continued = compiled(name, fill), compiled(name, go_on)
        for how, arguments in FILLS.items():
            state, ids = make(*arguments)
            jxr.save(tmp_path / name / how, buffer, state, extras=ids)
            (batch, _), old, _ = result = continued(state, ids)
            assert old.valid.any() == (how != "empty")
            assert batch.valid[..., -1, :].all()
            expected[f"{name}, {how}"] = as_bytes(result).tobytes()
    subprocess.run([sys.executable, saved_states.__file__, tmp_path], check=True, timeout=300)
    with np.load(tmp_path / "after.npz") as after:
        assert [name for name in expected if after[name].tobytes() != expected[name]] == []


@pytest.mark.parametrize("sampler", [jxr.Softmax(0.7), jxr.Prioritized()], ids=repr)
def test_a_rebuilt_tree_has_the_bits_that_an_optimized_loop_gave_it(sampler):
    buffer = jxr.Buffer(3000, sampler=sampler)

    def step(state, key):
        return buffer.add(state, jnp.arange(7), priority=3 * jax.random.uniform(key, 7)), None

    state, _ = jax.lax.scan(step, buffer.init(0), keys(500))
    assert bits(saving.from_arrays(saving.to_arrays(buffer, state), buffer, 0)) == bits(state)


@quickly
def test_weights_from_a_schedule_of_alpha_are_kept():
    state = filled(jxr.prioritized(4, alpha=1, epsilon=0), [0], priority=9)
    buffer = jxr.prioritized(4, alpha=0.5, epsilon=0)
    arrays = saving.to_arrays(buffer, buffer.add(state, 1, priority=9))
    assert buffer.total_weight(saving.from_arrays(arrays, buffer, 0)) == 9 + 3


def test_a_loaded_state_can_be_donated_and_fields_go_by_name(path):
    state = jxr.load(path, BUFFER, jxr.Step(np.zeros(3), None, 0.0, None, None, None))
    step = jxr.Step(np.ones(3), None, 7.0, None, None, None)
    state = jax.jit(BUFFER.add, donate_argnums=0)(state, step)
    assert BUFFER.contents(state).data.reward.tolist() == [2, 3, 4, 7]


def test_extras_come_back_as_they_were_and_may_be_read_in_part(path):
    extras = {"key": KEY, "n": 2**40, "note": "é", "curve": np.array([0.1]), "w": [jnp.ones(2)]}
    jxr.save(path, BUFFER, state_of(1), extras=extras | {"step": jnp.int32(5)})
    back = saving.load_extras(path, extras)
    assert jax.tree.map(type, back) == jax.tree.map(type, extras)
    assert jax.tree.all(jax.tree.map(lambda a, b: np.all(a == b), back, extras))
    assert saving.load_extras(path, {"step": 0}) == {"step": 5}
    for like, message in [
        ({"steps": 0}, "no extra called 'steps'. It has curve, key"),
        ({"w": [jnp.ones(3)]}, r"'w/0' .* is float32\[2\], but in like it is float32\[3\]"),
        ({"n": jnp.int32(0)}, "does not fit int32"),
        ({"note": 0}, "only one is a string"),
    ]:
        with pytest.raises(ValueError, match=message):
            saving.load_extras(path, like)


@since(0, 7)  # For an Orbax that restores in part.
def test_orbax_itself_reads_the_arrays_and_no_file_is_a_pickle(path):
    arrays = next(path.glob("arrays-*"))
    as_numpy = {"table0_store_0": ocp.RestoreArgs(restore_type=np.ndarray)}
    args = ocp.args.PyTreeRestore({"table0_store_0": 0}, as_numpy, partial_restore=True)
    rows = ocp.PyTreeCheckpointHandler(use_ocdbt=False).restore(arrays, args=args)
    assert rows["table0_store_0"][:, 3].tolist() == [4, 1, 2, 3, 0]
    for file in filter(Path.is_file, path.rglob("*")):
        # Zarr's chunks are raw bytes.
        if "c" not in file.relative_to(path).parts and file.suffix != ".lock":
            assert json.loads(file.read_bytes())


def test_an_array_that_is_written_in_pieces_comes_back_whole(path, monkeypatch):
    monkeypatch.setattr(saving._arrays, "_PIECE_BYTES", 33)
    jxr.save(path, BUFFER, state_of(1))
    assert len(list(path.glob("*/table0_store_0/c/*/*"))) == 3
    assert bits(jxr.load(path, BUFFER, EXAMPLE)) == bits(state_of(1))


def test_saving_works_inside_a_notebooks_event_loop_and_from_host_arrays(path):
    async def cell():
        jxr.save(str(path), BUFFER, jax.device_get(state_of(2)))
        return loaded(path)

    assert asyncio.run(cell()) == 2
    assert len(list(path.iterdir())) == 3  # The manifest, its arrays and the lock.


@pytest.mark.parametrize(
    ("buffer", "example", "message"),
    [
        (
            BUFFER,
            {**EXAMPLE, "obs": np.zeros(4)},
            r"obs: float32\[3\], but the example has obs: fl",
        ),
        (BUFFER, {**EXAMPLE, "reward": 0}, r"reward: float32\[\], .* reward: int32\[\]"),
        (BUFFER, {"obs": np.zeros(3)}, r"reward: float32\[\], but the example has no such field"),
        (jxr.prioritized(5), EXAMPLE, "capacity=4, but this one has capacity=5.*jxr.resize"),
        (jxr.uniform(4), EXAMPLE, "sampler=Prioritized, but this one has sampler=Uniform"),
        (jxr.prioritized(4, alpha=0.7), EXAMPLE, "alpha=0.6, but this one has alpha=0.7"),
        (jxr.prioritized(4, unique=True), EXAMPLE, "unique=False"),
        (jxr.Bucketed(BUFFER, 2), EXAMPLE, "num_buckets=None"),
        (jxr.TrajectoryBuffer(4), EXAMPLE, "kind=Buffer"),
        (EXAMPLE, BUFFER, "buffer must be a buffer"),
    ],
)
def test_a_buffer_or_example_that_does_not_match_the_checkpoint_is_named(
    path, buffer, example, message
):
    with pytest.raises(ValueError, match=message):
        jxr.load(path, buffer, example)


def test_damage_to_any_file_is_found_and_a_new_save_mends_it(path):
    files = [file for file in path.rglob("*") if file.is_file() and file.suffix != ".lock"]
    for file in files:
        good = file.read_bytes()
        middle = len(good) // 2
        altered = good[:middle] + bytes([good[middle] ^ 1]) + good[middle + 1 :]
        for bad, problem in [(good[:middle], "truncated"), (altered, "altered")]:
            file.write_bytes(bad)
            with pytest.raises(ValueError, match=f"is damaged: .*{file.name}.* {problem}"):
                loaded(path)
        file.write_bytes(good)
    next(path.glob("*/table0_store_0/c/0/0")).unlink()
    with pytest.raises(ValueError, match="table0_store_0/c/0/0 is missing"):
        loaded(path)
    (path / MANIFEST).write_text("{")
    jxr.save(path, BUFFER, state_of(2))
    assert loaded(path) == 2
    assert len(list(path.iterdir())) == 3  # The manifest, its arrays and the lock.


def test_a_path_may_lead_through_a_parent_folder(tmp_path, monkeypatch):
    buffer = jxr.fifo(2)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    jxr.save("../saved", buffer, buffer.add(buffer.init(0), 7))
    assert buffer.contents(jxr.load("../saved", buffer, 0)).trim().data.tolist() == [7]


def test_a_newer_format_is_neither_read_nor_replaced(path):
    manifest = json.loads((path / MANIFEST).read_text())
    (path / MANIFEST).write_text(json.dumps(manifest | {"version": 3}))
    for use in (loaded, saving.summary, lambda path: jxr.save(path, BUFFER, state_of(2))):
        with pytest.raises(ValueError, match=r"format version 3.*newer jaxreplay"):
            use(path)


def test_only_a_checkpoint_is_replaced(path):
    (notes := path / "notes.txt").write_text("mine")
    jxr.save(path, BUFFER, state_of(2))
    for other in (path.parent, notes):
        with pytest.raises(FileExistsError, match="not a jaxreplay checkpoint"):
            jxr.save(other, BUFFER, state_of(3))
        with pytest.raises(ValueError, match="not a jaxreplay checkpoint"):
            loaded(other)
    assert (loaded(path), notes.read_text()) == (2, "mine")


def test_a_first_save_that_was_killed_reads_as_none_and_is_cleared(path):
    (path / MANIFEST).rename(path / f"{MANIFEST}.tmp")
    for empty in (path, path / "nothing"):
        with pytest.raises(FileNotFoundError, match="No checkpoint has been saved"):
            loaded(empty)
    jxr.save(path, BUFFER, state_of(2))
    assert len(list(path.iterdir())) == 3  # The manifest, its arrays and the lock.


@pytest.mark.parametrize("room", [100, 2000], ids=["in the arrays", "in the manifest"])
def test_a_failed_write_leaves_the_last_checkpoint(path, room):
    state, limits = state_of(2), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as caught:
            jxr.save(path, BUFFER, state, extras={"note": "long " * 500})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert loaded(path) == 1
    assert len(list(path.glob("arrays-*"))) == 1
    jxr.save(path, BUFFER, state)
    assert loaded(path) == 2


def test_mistakes_in_a_save_are_named_and_write_nothing(path):
    state = state_of(2)
    for message, attempt in {
        "differs in capacity": lambda: jxr.save(path, jxr.fifo(4), state),
        "must come from this buffer's init": lambda: jxr.save(path, BUFFER, (state, state)),
        "in traced code": lambda: jax.jit(lambda state: jxr.save(path, BUFFER, state))(state),
        "not a local path": lambda: jxr.save("gs://bucket/run", BUFFER, state),
        "extras/f is <function": lambda: jxr.save(path, BUFFER, state, extras={"f": loaded}),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()
    assert loaded(path) == 1


@pytest.fixture(scope="module")
def format_1(tmp_path_factory):
    """Written by the first release. Never write it again: a later format gets a file of its own."""
    folder = tmp_path_factory.mktemp("format_1")
    with zipfile.ZipFile(Path(__file__).with_name("format_1.zip")) as archive:
        archive.extractall(folder)
    yield folder
    shutil.rmtree(folder)


@quickly
def test_format_1_items_open(format_1):
    """0 to 5 were added with priorities 1 to 6 and version 2, and then 3 was evicted."""
    buffer = jxr.prioritized(4, alpha=1, epsilon=0, unique=lambda item: item["id"] % 10)
    example = {"id": 0, "half": np.zeros(2, jnp.bfloat16)}
    state = jxr.load(format_1 / "items", buffer, example)
    stored = buffer.contents(state).trim()
    assert stored.data["half"].astype(float).tolist() == [[1, -1], [2, -2], [2.5, -2.5]]
    assert (stored.priority.tolist(), stored.version.tolist()) == ([3, 5, 6], [2, 2, 2])
    assert counts(buffer.stats(state)) == {"added": 6, "displaced": 2, "evicted": 1}
    assert buffer.total_weight(state) == 14
    assert buffer.find(state, keys=np.array([4, 3])).data["id"].tolist() == [4, 0]
    state = buffer.add(state, {"id": 7, "half": [0, 0]})
    assert buffer.contents(state).priority.tolist() == [3, 5, 6, 6]
    extras = saving.load_extras(format_1 / "items", {"step": 0, "note": "", "key": KEY})
    assert extras == {"step": 6, "note": "hello", "key": jax.random.key(7)}

    with jxr.Journal(format_1 / "journal") as journal:  # Appended to before the eviction.
        restored = buffer.contents(journal.restore(buffer, example))
    assert (restored.data["id"].tolist(), restored.priority.tolist()) == (
        [2, 3, 4, 5],
        [3, 4, 5, 6],
    )


@quickly
def test_format_1_fields_that_share_arrays_open(format_1):
    rows = {"xy": [[1.0, 2], [3, 4]], "reward": [0.5, -1], "done": [True, False]}
    rows |= {"action": [7, 8], "step": [0, 1], "frame": [np.arange(129.0).tolist()] * 2}
    example = {name: np.array(field)[0] for name, field in rows.items()}
    stored = jxr.fifo(2).contents(jxr.load(format_1 / "packed", jxr.fifo(2), example)).data
    assert {name: field.tolist() for name, field in stored.items()} == rows


@quickly
def test_format_1_trajectories_open(format_1):
    """Observations 0 to 4 were an episode that terminated, and 10 to 13 an open one."""
    buffer = jxr.TrajectoryBuffer(8, view=jxr.NStep(2, 0.5, history=2))
    state = jxr.load(format_1 / "trajectories", buffer, saved_states.STEP)
    data = buffer.contents(buffer.add(state, jxr.Step(13, 0, 1.0, 14, False, False))).trim().data
    assert data.obs.tolist() == [[2, 3], [10, 10], [10, 11], [11, 12]]
    assert data.next_obs.tolist() == [[3, 4], [11, 12], [12, 13], [13, 14]]
    assert data.discount.tolist() == [0, 0.25, 0.25, 0.25]


@quickly
def test_format_1_stacks_of_buckets_open(format_1):
    """Stack s was offered 10 s + (0, 1, 2, 3, 4), for buckets 0, 1, 1, 1 and 9, as their scores."""
    buffer = jxr.Bucketed(jxr.roulette(2, temperature=0.5), 2)
    second = jax.tree.map(lambda leaf: leaf[1], jxr.load(format_1 / "buckets", buffer, 0))
    assert [held(buffer, second, bucket=bucket) for bucket in (0, 1)] == [[10], [12, 13]]
    (about,) = saving.summary(format_1 / "buckets")["buffers"]
    assert (about["stack"], about["size"], about["counts"]["refused_invalid"]) == ([2], 6, 2)


def tiled_cases():
    """Sizes at which arrays are tiled, and the rows that each was given."""
    number = np.arange(140)
    rows = {
        "frame": (number[:, None, None] + np.arange(33 * 30).reshape(33, 30)).astype(np.uint8),
        "obs": np.float32(number[:, None] + np.arange(5) / 8),
        "done": number % 3 == 0,
        "wave": np.complex64(number[:, None] + 1j * np.arange(3)),
    }
    frames = rows["frame"]
    steps = jxr.Step(
        frames[:-1], number[1:], number[1:] / 2, frames[1:], number[1:] % 50 == 0, False
    )
    steps = steps._replace(truncated=number[1:] < 0)
    return {
        "items": (jxr.prioritized(127, unique=True), rows),
        "steps": (
            jxr.TrajectoryBuffer(127, view=jxr.NStep(2, history=2), sampler=jxr.Prioritized()),
            jax.tree.map(lambda field: field[:, None], steps),
        ),
    }


def tiled_state(buffer, rows):
    lead = 1 if isinstance(buffer, jxr.Buffer) else 2
    example = jax.tree.map(lambda field: field[(0,) * lead], rows)
    return buffer.add(buffer.init(example), rows, priority=2.0), example


@quickly
@pytest.mark.parametrize("name", tiled_cases())
def test_rows_that_the_first_release_saved_untiled_open_and_are_saved_alike(name, tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("format_1_wide.zip")) as archive:
        archive.extractall(tmp_path)
    buffer, rows = tiled_cases()[name]
    state, example = tiled_state(buffer, rows)
    then = dict(np.load(tmp_path / f"{name}.npz"))
    now = saving.to_arrays(buffer, state)
    assert json.loads(now.pop("about")) == json.loads(str(then["about"])) | {"version": 2}
    expected = {name: then[name].copy() for name in now}
    for array in (expected[name] for name in now if "store" in name):
        array[:-1][~then["table0_serial"].any(axis=1)] = 0  # Steps that have left.
    assert bits(now) == bits(expected)

    jxr.save(tmp_path / "again", buffer, state)
    loads = [jxr.load(tmp_path / folder, buffer, example) for folder in (name, "again")]
    loads.append(saving.from_arrays(then, buffer, example))
    if name == "items":
        with jxr.Journal(tmp_path / "journal") as journal:
            loads.append(journal.restore(buffer, example))
    for back in loads:
        assert bits(buffer.contents(back)) == bits(buffer.contents(state))


@quickly
def test_to_arrays_makes_no_second_store_on_the_device_and_outlasts_a_donation():
    buffer, frame = jxr.uniform(200), np.ones((84, 84), np.uint8)
    state = buffer.add(buffer.init(frame), frame)
    before = sum(array.nbytes for array in jax.live_arrays())
    arrays = saving.to_arrays(buffer, state)
    assert sum(array.nbytes for array in jax.live_arrays()) - before < buffer.nbytes(frame) / 100
    jax.block_until_ready(jax.jit(buffer.add, donate_argnums=0)(state, 2 * frame))
    assert arrays["table0_store_0"].sum(axis=(1, 2)).tolist() == [84 * 84] + [0] * 200


@quickly
def test_an_array_of_the_wrong_shape_is_named_and_not_broadcast():
    buffer, row = jxr.uniform(127), np.ones(9)
    arrays = saving.to_arrays(buffer, buffer.init(row))
    with pytest.raises(ValueError, match=r"store_0 must be float32\[128, 9\]"):
        saving.from_arrays(arrays | {"table0_store_0": np.float32([row])}, buffer, row)
