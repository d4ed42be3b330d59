"""On every storage, a `Stateful` keeps the laws, and gives the same batches from the same seed."""

import jax.numpy as jnp
import numpy as np
import pytest
from any_jax import FOUR_BITS
from helpers import bits, check_machine, slow_but
from laws import EXAMPLE, Laws, by_x

import jaxreplay as jxr
from jaxreplay._storage import host, storage

pytestmark = pytest.mark.usefixtures("quick_compile")

STORAGES = {
    "host": lambda _: jxr.HostStorage(),
    "compressed": lambda _: jxr.HostStorage(compress=True),
    "disk": lambda folders: jxr.DiskStorage(folders.mktemp("rows")),
}
BUFFERS = {
    "prioritized": jxr.prioritized(5, max_uses=2),
    "pool": jxr.shuffle(5, unique=True, max_staleness=2),
    "wheel": jxr.roulette(9, temperature=0.5, unique=by_x),
    "reservoir": jxr.reservoir(5, sampler=jxr.LeastUsed()),
    "fifo": jxr.fifo(5),
}


@pytest.fixture(autouse=True)
def _small_items_count_as_large(monkeypatch):
    monkeypatch.setattr(host, "_WORTH_COMPRESSING", 1)
    monkeypatch.setattr(storage, "HOST_BLOCK_BYTES", 400)


CASES = [f"prioritized {kind}" for kind in STORAGES]
CASES += ["pool host", "pool disk", "wheel compressed", "reservoir host", "fifo compressed"]


@pytest.mark.parametrize("case", slow_but(CASES, "prioritized disk"))
def test_every_storage_keeps_the_laws(case, tmp_path_factory):
    buffer, kind = case.split()

    def wrap(buffer):
        return jxr.Stateful(buffer, EXAMPLE, storage=STORAGES[kind](tmp_path_factory))

    check_machine(lambda: Laws(wrap, BUFFERS[buffer]))


def same_everywhere(play, folders):
    expected = [bits(each) for each in play(None)]
    for make in STORAGES.values():
        assert [bits(each) for each in play(make(folders))] == expected


VIEWS = {
    "history": jxr.NStep(3, history=2),
    "chunks": jxr.Chunks(3, history=2, gamma=0.5),
    "sequences": jxr.Sequences(3, period=2, burn_in=1),
    "hindsight": jxr.Hindsight(
        lambda obs: obs, lambda _, goal: goal, relabel_fn=lambda obs, goal: obs - goal
    ),
}


@pytest.mark.parametrize("view", slow_but([*VIEWS, "records"], "history"))
def test_every_view_draws_what_it_draws_from_the_device(view, tmp_path_factory):
    options = {"num_envs": 2, "sampler": jxr.Prioritized()}
    buffer = jxr.SequenceBuffer(40, length=3, **options)
    if view in VIEWS:
        buffer = jxr.TrajectoryBuffer(40, view=VIEWS[view], **options)

    def play(storage):
        replay = jxr.Stateful(buffer, jxr.Step(0, 0, 0.0, 0, False, False), storage=storage)
        rng = np.random.default_rng(0)
        for time in range(0, 60, 6):
            obs = np.arange(time, time + 6)[:, None] + [0, 100]
            replay.add(jxr.Step(obs, obs, obs / 2, obs + 1, *rng.random((2, 6, 2)) < 0.1))
            batch = replay.sample(8)
            replay.update_priorities(batch.ids, rng.random(8))
            ids = replay.window_ids(batch.ids) if view in ("sequences", "records") else batch.ids
            replay.update_items(ids, {"action": rng.integers(9, size=ids.slot.shape)})
            if view in VIEWS:
                replay.end_episodes(rng.random(2) < 0.2)
                yield replay.get(replay.shift(ids, 1), fields=["obs"]), replay.steps_left(ids)
            assert batch.valid.all()
            yield batch, replay.get(batch.ids), replay.contents(), replay.stats()
        yield replay.state

    same_everywhere(play, tmp_path_factory)


@pytest.mark.parametrize("wrapper", slow_but(["bucketed", "grouped", "unique buckets"], "bucketed"))
def test_every_wrapper_draws_what_it_draws_from_the_device(wrapper, tmp_path_factory):
    inner = jxr.prioritized(6, max_uses=2, unique="unique" in wrapper)
    buffer, route, where = jxr.Bucketed(inner, 3), "bucket", {"bucket": 1}
    if wrapper == "grouped":
        buffer, route, where = jxr.Grouped(inner, 2, max_open=2), "group", {}

    def play(storage):
        replay, rng = jxr.Stateful(buffer, 0, storage=storage), np.random.default_rng(0)
        for _ in range(6):
            receipt = replay.offer(rng.integers(30, size=9), **{route: rng.integers(3, size=9)})
            yield receipt, replay.get(receipt.ids), replay.sample(2, **where)
            yield replay.take(2, **where), replay.pop(1, **where)
            if inner.unique:
                yield replay.find(np.arange(30), **where)
                replay.load(saved(replay))
            else:
                replay.update_items(receipt.ids, replay.get(receipt.ids).data + 1)
            replay.evict(lambda item: jnp.sum(item) % 7 == 0)
            replay.state = replay.state
            yield replay.contents(**where), replay.stats()
        yield replay.pop_ready(1) if where else (), replay.state

    def saved(replay):
        replay.save(path := tmp_path_factory.mktemp("saved"))
        return path

    same_everywhere(play, tmp_path_factory)


def test_every_dtype_and_shape_comes_back_and_is_saved_bit_for_bit(tmp_path_factory):
    dtypes = ["bool", "uint8", "int16", "float32", "complex64", jnp.bfloat16, *FOUR_BITS[:1]]
    rng = np.random.default_rng(0)
    rows = {
        f"{np.dtype(dtype)}{shape}": rng.integers(-1, 5, (5, *shape)).astype(dtype)
        for dtype, shape in zip(dtypes * 2, [(), (3, 100), (0, 2)] * 5, strict=False)
    } | {"odd": np.float32([np.nan, -0.0, 1e-45, np.inf, 1])}
    buffer, example = jxr.fifo(5), {name: field[0] for name, field in rows.items()}
    for make in (*STORAGES.values(), lambda _: None):
        replay = jxr.Stateful(buffer, example, storage=make(tmp_path_factory))
        replay.add({name: np.asfortranarray(field) for name, field in rows.items()})
        replay.save(path := tmp_path_factory.mktemp("saved"))
        assert bits(replay.pop(5).data) == bits(rows)
        assert bits(buffer.contents(jxr.load(path, buffer, example)).data) == bits(rows)
        replay.load(path)
        assert bits(replay.contents().data) == bits(rows)


@pytest.mark.parametrize(
    ("buffer", "per_row"),
    [
        (jxr.uniform(8, unique=True), {}),
        (jxr.prioritized(8, overflow=jxr.DropLowest()), {"priority": np.ones(0)}),
        (jxr.Grouped(jxr.uniform(8, unique=True), 2, max_open=2), {"group": np.zeros(0, int)}),
    ],
    ids=["unique", "lowest", "groups"],
)
def test_an_add_of_no_rows_changes_nothing(buffer, per_row):
    replay = jxr.Stateful(buffer, 0, storage=jxr.HostStorage())
    before = bits(replay.state)
    assert replay.offer(np.zeros(0, int), **per_row).accepted.shape == (0,)
    assert bits(replay.state) == before


def test_rows_that_find_no_memory_to_be_compressed_in_are_kept(monkeypatch):
    def put(*_):
        raise MemoryError

    replay = jxr.Stateful(jxr.fifo(8), np.zeros(300), storage=jxr.HostStorage(compress=True))
    with monkeypatch.context() as patch:
        patch.setattr(host.CompressedColumn, "put", put)
        replay.add(np.full(300, 1.0))
        assert len(replay) == 1
        with pytest.raises(MemoryError):
            replay.add(np.full(300, 2.0))
        assert replay.contents().trim().data[:, -1].tolist() == [1]
    replay.add(np.full(300, 3.0))
    assert replay.pop(2).data[:, -1].tolist() == [1, 3]
