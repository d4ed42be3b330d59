"""What a client adds, samples and updates is what the same calls do in the learner's process."""

import collections
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import bits, counts, slow_but

import jaxreplay as jxr
from jaxreplay._backend.versions import enable_x64
from jaxreplay_client import _protocol

N = 40
NUMBERS = np.arange(N)
PRIORITIES = (NUMBERS * 7 % 11 + 1).astype(float)
STEP = jxr.Step(0.0, 0, 0.0, 0.0, False, False)
STEPS = jxr.Step(1.0 * NUMBERS, NUMBERS, PRIORITIES, NUMBERS + 1.0, NUMBERS % 9 == 8, NUMBERS < 0)
ROLLOUTS = jxr.Rollout.from_lists(
    [[n] for n in range(N)],
    [[n, n] for n in range(N)],
    [[-0.5, -1.0]] * N,
    reward=PRIORITIES,
    generation_step=NUMBERS // 4,
    max_prompt_length=2,
    max_generated_length=3,
)

# A buffer, its example, the rows, and the other arguments of each row.
CASES = {
    "prioritized": (jxr.prioritized(16), 0, NUMBERS, {"priority": PRIORITIES}),
    "top_k": (jxr.top_k(8), 0, NUMBERS, {"priority": PRIORITIES - 5}),
    "reservoir": (jxr.reservoir(8), 0, NUMBERS, {"version": NUMBERS}),
    "unique": (jxr.uniform(16, unique=True), 0, NUMBERS % 7, {}),
    "trajectory": (jxr.TrajectoryBuffer(32, num_envs=2, view=jxr.NStep(2)), STEP, STEPS, {}),
    "sequence": (jxr.SequenceBuffer(32, length=3, num_envs=2), 0, NUMBERS, {}),
    "bucketed": (jxr.Bucketed(jxr.uniform(8), 3), 0, NUMBERS, {"bucket": NUMBERS % 4}),
    "grouped": (
        jxr.Grouped(jxr.fifo(32), group_size=2, max_open=4),
        jxr.Rollout.example(2, 3),
        ROLLOUTS,
        {"group": NUMBERS // 3},
    ),
}
STORAGES = {
    "device": lambda path: None,
    "host": lambda path: jxr.HostStorage(),
    "disk": jxr.DiskStorage,
}
COMBINATIONS = [
    f"{name}-{storage}"
    for name in CASES
    for storage in STORAGES
    if name != "bucketed" or storage == "device"
]


def rows_at(tree, rows):
    return jax.tree.map(lambda field: field[rows], tree)


@pytest.mark.parametrize(
    "combination",
    slow_but(
        COMBINATIONS, "prioritized-disk", "trajectory-host", "bucketed-device", "grouped-device"
    ),
)
def test_a_buffer_ends_up_as_if_the_rows_were_added_locally(combination, serve, connect, tmp_path):
    name, storage = combination.split("-")
    buffer, example, items, per_row = CASES[name]
    local = jxr.Stateful(buffer, example)
    served = jxr.Stateful(buffer, example, storage=STORAGES[storage](tmp_path))
    env = {"env": 1} if name in ("trajectory", "sequence") else {}
    client = connect(serve(served), **env)
    per_row = per_row | {"mask": NUMBERS % 13 != 5}
    for rows in 0, 1, slice(2, 4), slice(4, 4), 4, slice(5, N):
        local.add(rows_at(items, rows), **rows_at(per_row, rows), **env)
        client.add(rows_at(items, rows), **rows_at(per_row, rows))
    client.flush()

    where = {"bucket": 1} if name == "bucketed" else {}
    assert len(served) > 0
    assert bits(served.contents(**where)) == bits(local.contents(**where))
    assert counts(served.stats()) == counts(local.stats())
    batch, expected = client.sample(5, **where), local.sample(5, **where)
    fields = expected.data._asdict() if isinstance(expected.data, tuple) else expected.data
    assert bits(batch.data) == bits(fields)
    for field in "valid", "probability", "priority", "version":
        assert bits(getattr(batch, field)) == bits(getattr(expected, field))


def test_a_mix_takes_each_source_and_gives_its_own_importance_weights(serve, connect):
    mixed = jxr.Mixed([jxr.prioritized(16), jxr.prioritized(64)])
    local, served = jxr.Stateful(mixed, (0, 0)), jxr.Stateful(mixed, (0, 0))
    client = connect(serve(served))
    for target in local, client:
        target.add(NUMBERS[:4], priority=PRIORITIES[:4])
        target.add(NUMBERS + 100, priority=PRIORITIES, source=1)
    client.flush()

    batch, expected = client.sample((2, 6)), local.sample((2, 6))
    assert batch.data.tolist() == expected.data.tolist()
    assert batch.source.tolist() == expected.source.tolist()
    np.testing.assert_allclose(
        batch.importance_weights(0.5), expected.importance_weights(0.5), 1e-5
    )
    client.update_priorities(batch.ids, batch.data)
    local.update_priorities(expected.ids, expected.data)
    assert bits(served.state) == bits(local.state)


def test_ids_can_be_indexed_and_joined(serve, connect):
    replay = jxr.Stateful(jxr.prioritized(16), 0)
    replay.add(np.arange(4), priority=1)
    client = connect(serve(replay))
    first, second = client.sample(5), client.sample(5)
    client.update_priorities(np.concatenate([first.ids[:1], second.ids[:1]]), 9)
    chosen = {first.data[0], second.data[0]}
    assert replay.contents().trim().priority.tolist() == [1 + 8 * (n in chosen) for n in range(4)]


def test_fields_are_matched_by_name_whatever_holds_them(serve, connect):
    @dataclasses.dataclass
    class Obs:
        pose: tuple
        image: np.ndarray

    obs = {"image": np.zeros((2, 2), np.uint8), "pose": (0.0, 0.0)}
    replay = jxr.Stateful(jxr.fifo(8), STEP._replace(obs=obs, next_obs=None))
    client = connect(serve(replay))
    rest = {"truncated": True, "terminated": False, "reward": 3, "action": True}
    image = np.arange(8).reshape(2, 4)[:, ::2]
    client.add(rest | {"obs": collections.OrderedDict(pose=[1, 2], image=image.tolist())})
    client.add(jxr.Step(obs=Obs((1, 2), image.astype(">u2")), next_obs=None, **rest))
    client.flush()

    stored = replay.contents().trim().data
    assert stored.obs["image"].tolist() == [[[0, 2], [4, 6]]] * 2
    assert np.array(stored.obs["pose"]).tolist() == [[1, 1], [2, 2]]
    assert [field.tolist() for field in stored[1:3] + stored[4:6]] == [
        [1, 1],
        [3, 3],
        [0, 0],
        [1, 1],
    ]
    assert client.sample(1).data["obs"]["pose"]["1"].tolist() == [2]


def test_an_array_may_be_reused_as_soon_as_add_returns(serve, connect):
    replay = jxr.Stateful(jxr.fifo(8), np.zeros(2, np.float32))
    client = connect(serve(replay))
    row = np.zeros(2, np.float32)
    for _ in range(3):
        client.add(row)
        row += 1
    client.flush()
    assert replay.contents().trim().data[:, 0].tolist() == [0, 1, 2]


def test_a_dtype_that_numpy_lacks_travels_as_float32(serve, connect):
    replay = jxr.Stateful(jxr.fifo(8), jnp.bfloat16(0))
    client = connect(serve(replay))
    client.add(np.array([1.5, np.inf], jnp.bfloat16))
    client.add(257.0)
    with pytest.raises(ValueError, match="does not fit the range"):
        client.add(np.finfo(np.float32).max)
    client.flush()
    assert bits(client.sample(3).data) == bits(np.float32([1.5, np.inf, 256]))


def test_the_threads_of_the_server_keep_64_bits(serve, connect):
    with enable_x64(True):
        client = connect(serve(jxr.Stateful(jxr.fifo(8), np.int64(0))))
    client.add(2**40 + 1)
    client.flush()
    assert client.sample(1).data.tolist() == [2**40 + 1]


def test_a_sample_waits_or_raises_as_a_local_one_does(serve, connect, threads):
    replay = jxr.Stateful(jxr.prioritized(16), 0)
    client = connect(serve(replay))
    with pytest.raises(RuntimeError, match="Nothing can be sampled"):
        client.sample(5)
    with pytest.raises(TimeoutError, match=r"After 0\.1 s, the draw still waits for items"):
        client.sample(5, timeout=0.1)
    batch = threads.submit(client.sample, 5, timeout=60)
    client.add(7)
    assert batch.result().data.tolist() == [7] * 5


def test_parameters_are_a_copy_of_the_latest_and_are_awaited(serve, connect, threads):
    server = serve(jxr.Stateful(jxr.fifo(8), 0))
    client = connect(server)
    with pytest.raises(TimeoutError, match="has published no parameters"):
        client.parameters(timeout=0)
    first = threads.submit(client.parameters)
    bias = np.ones(3, np.int8)
    server.publish({"mlp/~/linear": [bias, jnp.eye(2, dtype=jnp.bfloat16)]}, jnp.int32(4))
    bias += 1

    params, version = first.result()
    layer = params["mlp/~/linear"]
    assert version == 4
    assert bits(layer) == bits({"0": np.ones(3, np.int8), "1": np.eye(2, dtype=np.float32)})
    assert all(array.flags.aligned and array.flags.writeable for array in layer.values())
    with pytest.raises(TimeoutError, match="newer than version 4"):
        client.parameters(newer_than=4, timeout=0.05)
    server.publish(5.0, version=5)
    server.publish(6.0, version=6)
    assert client.parameters(newer_than=4) == (6.0, 6)


def test_parameters_in_many_pieces_are_all_of_one_version(serve, connect, threads, monkeypatch):
    monkeypatch.setattr(_protocol, "PIECE_BYTES", 1000)
    server = serve(jxr.Stateful(jxr.fifo(8), 0))
    client = connect(server)
    server.publish(np.arange(5000), version=0)
    fetched = threads.submit(lambda: [client.parameters() for _ in range(5)])
    version = 0
    while not fetched.done():
        version += 1
        server.publish(np.arange(5000) + version, version)
    for params, version in fetched.result():
        assert np.array_equal(params, np.arange(5000) + version)


@pytest.mark.slow
def test_parameters_may_be_larger_than_the_2_gib_of_a_flight_message(serve, connect):
    server = serve(jxr.Stateful(jxr.fifo(8), 0))
    weights = np.zeros(2**31 + 5, np.uint8)
    weights[[0, 2**30, -1]] = 1
    server.publish(weights, version=1)
    params, _ = connect(server).parameters()
    assert np.flatnonzero(params).tolist() == [0, 2**30, 2**31 + 4]
