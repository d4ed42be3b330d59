"""A limit or a full buffer holds clients back, and no client holds back another."""

import itertools

import numpy as np
import pytest
from network import Proxy, eventually, port_of

import jaxreplay as jxr
from jaxreplay._host import limit
from jaxreplay_client import _protocol

STEP = jxr.Step(0, 0, 0.0, 0, False, False)


@pytest.fixture
def small_chunks(monkeypatch):
    """A chunk then has 4 rows, and a client has room for 8 more."""
    monkeypatch.setattr(_protocol, "MAX_CHUNK_ROWS", 4)


def queue(capacity):
    return jxr.Buffer(capacity, sampler=jxr.Oldest(), overflow=jxr.Reject())


def popped(replay, count, **where):
    rows = []
    while len(rows) < count:
        rows += replay.pop(1, timeout=0.02, **where).trim().data.tolist()
    return rows


def test_the_rows_that_a_limit_admits_at_once_are_those_that_it_admits_one_by_one():
    for ratio, min_size, drawn, added in itertools.product(
        [0.3, 1, 4], [0, 7], [0, 9, 50], [0, 12]
    ):
        rate = jxr.RateLimit(ratio, min_size)
        usage = limit.Usage(drawn, largest_add=1, largest_draw=8)
        refused = next(n for n in itertools.count() if not limit.can_add(rate, usage, added + n, 1))
        assert limit.rows_to_add(rate, usage, added) == refused


def test_a_rate_limit_admits_part_of_a_chunk_and_its_slack_does_not_grow(serve, connect):
    replay = jxr.Stateful(jxr.uniform(1000), 0, limit=jxr.RateLimit(2, min_size=10))
    server = serve(replay)
    client = connect(server)
    client.add(np.arange(500))
    for draws in range(1, 30):
        client.sample(8)
        # The slack is (2 + 8) / 2, so the debt 2 * (added - 10) - 8 * draws stops at 4.
        eventually(lambda draws=draws: server.stats().rows >= 12 + 4 * draws)
        assert len(replay) == 12 + 4 * draws
    assert server.stats().waiting == 500 - len(replay)
    assert replay.contents().trim().data.tolist() == list(range(len(replay)))


def test_a_limit_lets_rows_through_for_a_draw_that_lacks_them(serve, connect):
    replay = jxr.Stateful(jxr.fifo(64), 0, limit=jxr.RateLimit(8))
    connect(serve(replay)).add(np.arange(50))
    assert replay.pop(20, partial=False, timeout=60).data.tolist() == list(range(20))


def test_a_full_queue_refuses_no_row_though_a_chunk_is_larger_than_it(serve, connect):
    replay = jxr.Stateful(queue(6), 0)
    server = serve(replay)
    for first in 0, 1000, 2000:
        connect(server).add(np.arange(first, first + 50))
    rows = popped(replay, 150)
    for first in 0, 1000, 2000:
        assert [row for row in rows if row // 1000 == first // 1000] == list(
            range(first, first + 50)
        )
    assert replay.stats().refused_full == 0


def test_clients_that_are_held_back_take_turns(serve, connect):
    replay = jxr.Stateful(queue(1), 0)
    replay.add(-1)
    server = serve(replay)
    connect(server).add(np.arange(100))
    eventually(lambda: server.stats().waiting == 100)
    connect(server).add([1000, 1001])
    eventually(lambda: server.stats().waiting == 102)
    assert popped(replay, 6) == [-1, 0, 1000, 1, 1001, 2]


def test_clients_that_are_held_back_open_no_more_groups_than_their_adds_would(serve, connect):
    replay = jxr.Stateful(jxr.Grouped(queue(1), group_size=2, max_open=1), 0)
    replay.add([0, 0], group=0)
    server = serve(replay)
    for group in 1, 2, 3:
        connect(server).add([group, group], group=group)
    eventually(lambda: server.stats().waiting == 6)
    for added in 2, 3, 4:
        replay.pop(1)
        eventually(lambda added=added: replay.stats().added == added)
    assert replay.stats().dropped_rows == 0


def test_a_full_bucket_holds_back_only_the_client_whose_next_row_is_for_it(serve, connect):
    replay = jxr.Stateful(jxr.Bucketed(queue(2), 2), 0)
    server = serve(replay)
    stuck, other = connect(server), connect(server)
    stuck.add([1, 2, 3, 4], bucket=[0, 0, 0, 1])
    eventually(lambda: server.stats().rows == 2)
    other.add([5, 6, 7], bucket=1)
    assert popped(replay, 3, bucket=1) == [5, 6, 7]
    assert popped(replay, 3, bucket=0) == [1, 2, 3]
    assert popped(replay, 1, bucket=1) == [4]


def test_the_chunks_that_wait_go_in_as_one_add(serve, connect):
    replay = jxr.Stateful(queue(6), 0)
    replay.add(np.arange(6))
    server = serve(replay)
    for first in 10, 20, 30:
        connect(server).add([first, first + 1])
    eventually(lambda: server.stats().waiting == 6)
    replay.pop(6)
    eventually(lambda: server.stats().rows == 6)
    assert server.stats().adds == 1


def test_a_client_that_is_held_back_takes_only_a_few_chunks(serve, connect, small_chunks):
    replay = jxr.Stateful(queue(6), 0)
    replay.add(np.arange(-6, 0))
    server = serve(replay)
    client = connect(server)
    client.add(np.arange(4))
    eventually(lambda: server.stats().waiting == 4)
    for number in range(4, 12):
        client.add(number, timeout=0)
    with pytest.raises(TimeoutError, match="still holds rows back"):
        client.add(12, timeout=0.1)
    with pytest.raises(TimeoutError, match="still holds rows back"):
        client.flush(timeout=0.1)
    assert server.stats().waiting == 4
    assert popped(replay, 18) == list(range(-6, 12))


def test_a_drop_loses_the_oldest_unsent_rows_and_ends_the_episode(serve, connect, small_chunks):
    replay = jxr.Stateful(jxr.TrajectoryBuffer(64, view=jxr.Sequences(1)), STEP)
    with Proxy(port_of(serve(replay).address)) as proxy:
        client = connect(proxy, when_full="drop")
        client.add(STEP)
        client.flush()
        proxy.stall("request")
        for action in range(1, 30):
            client.add(STEP._replace(action=action))  # Its observations alone would show no gap.
        proxy.resume()
        client.flush()

    steps = replay.contents().trim().data
    actions = steps.action[:, 0].tolist()
    assert actions[-8:] == list(range(22, 30))
    assert client.dropped == 30 - len(actions) > 0
    before_gap = [action for action, later in itertools.pairwise(actions) if later != action + 1]
    assert steps.action[steps.truncated].tolist() == before_gap


def test_close_gives_up_on_rows_that_are_held_back_and_says_how_many(serve, connect):
    replay = jxr.Stateful(queue(6), 0)
    replay.add(np.arange(6))
    client = connect(serve(replay), timeout=1)
    client.add(np.arange(3))
    with pytest.raises(TimeoutError, match="closed with 3 rows"):
        client.close()


def test_a_client_that_reads_no_reply_holds_back_no_other(serve, connect):
    replay = jxr.Stateful(jxr.fifo(8), 0)
    server = serve(replay)
    server.publish(np.zeros(2**22), version=0)
    with Proxy(port_of(server.address)) as proxy:
        stalled = connect(proxy)
        proxy.stall("reply")
        stalled.add(1)
        with connect(server) as other:
            other.add(2)
            assert other.parameters()[1] == 0
        assert 2 in replay.contents().trim().data


def test_clients_learn_that_the_buffer_was_closed_before_the_server_goes(serve, connect, tmp_path):
    replay = jxr.Stateful(queue(1), 0)
    server = serve(replay, checkpoint=tmp_path)
    idle, held_back = connect(server), connect(server)
    idle.add(1)
    idle.flush()
    held_back.add(2)
    replay.close()
    server.close()
    for call in held_back.flush, held_back.close, lambda: idle.add(3):
        with pytest.raises(RuntimeError, match="buffer is closed"):
            call()
    idle.close()
    assert replay.contents().trim().data.tolist() == [1]


def test_a_query_waits_for_no_restart_once_the_buffer_and_the_server_are_closed(
    serve, connect, threads
):
    replay = jxr.Stateful(queue(1), 0)
    server = serve(replay)
    client = connect(server, timeout=600)
    waiting = threads.submit(client.parameters)
    replay.close()
    server.close()
    for query in waiting, threads.submit(client.parameters), threads.submit(client.sample, 1):
        with pytest.raises(RuntimeError, match="buffer is closed, and the server has gone"):
            query.result(60)


def test_threads_may_share_a_client(serve, connect, threads, small_chunks):
    replay = jxr.Stateful(jxr.fifo(1000), 0)
    client = connect(serve(replay))

    def add(first):
        for number in range(first, first + 100):
            client.add(number)
        client.flush()
        stored = replay.contents().trim().data
        return stored[stored // 1000 == first // 1000].tolist()

    for first, stored in zip([0, 1000, 2000], threads.map(add, [0, 1000, 2000]), strict=True):
        assert stored == list(range(first, first + 100))
