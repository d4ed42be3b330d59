"""Each row is offered once and in order, across lost replies, restarts and failed saves."""

import errno
import json
import shutil
import signal
import types

import jax
import numpy as np
import pytest
from network import Proxy, eventually, free_port, port_of

import jaxreplay as jxr
from jaxreplay._service import feeder
from jaxreplay.saving import _checkpoint
from jaxreplay_client import _outbox


def new_buffer():
    return jxr.Stateful(jxr.prioritized(1000), 0)


def rows(replay):
    return replay.contents().trim().data.tolist()


def add(client, numbers):
    client.add(np.array(numbers))
    client.flush()


def kill(server):
    """Stops a server as a kill does, without a save."""
    server._stop()


def test_a_chunk_whose_request_or_reply_was_lost_comes_once(serve, connect):
    replay = new_buffer()
    with Proxy(port_of(serve(replay).address)) as proxy, connect(proxy) as client:
        for first in range(0, 200, 10):
            was_cut = proxy.cut("reply" if first % 20 else "request")
            add(client, range(first, first + 10))
            assert was_cut.wait(60)
    assert rows(replay) == list(range(200))


def test_a_client_sends_again_what_the_checkpoint_lacks(serve, connect, tmp_path):
    first = serve(new_buffer(), checkpoint=tmp_path)
    client = connect(first)
    add(client, range(10))
    first.save()
    add(client, range(10, 20))
    kill(first)
    client.add(np.arange(20, 30))

    replay = new_buffer()
    second = serve(replay, port=port_of(first.address), checkpoint=tmp_path)
    client.close()
    assert second.stats().rows == 20
    assert rows(replay) == list(range(30))
    saved = new_buffer()
    saved.load(tmp_path)
    assert rows(saved) == list(range(30))


def test_a_checkpoint_may_fall_within_a_chunk(serve, connect, tmp_path):
    def limited(min_size):
        return jxr.Stateful(jxr.prioritized(1000), 0, limit=jxr.RateLimit(1, min_size))

    first = serve(limited(4), checkpoint=tmp_path)
    client = connect(first)
    client.add(np.arange(10))
    eventually(lambda: first.stats().rows == 4)
    first.close()
    replay = limited(100)
    serve(replay, port=port_of(first.address), checkpoint=tmp_path)
    client.flush()
    assert rows(replay) == list(range(10))


@pytest.mark.parametrize("how", ["same buffer", "own checkpoint"])
def test_the_numbers_stay_with_the_buffer_and_go_into_any_save(how, serve, connect, tmp_path):
    replay = new_buffer()
    first = serve(replay)
    with Proxy(port_of(first.address)) as proxy:
        client = connect(proxy, timeout=6)
        add(client, range(5))
        proxy.stall("reply")
        client.add(np.arange(5, 10))
        eventually(lambda: first.stats().rows == 10)
        was_cut = proxy.cut("reply")
        kill(first)
        if how == "own checkpoint":
            replay.save(tmp_path, extras={"step": 3})
            replay = new_buffer()
            replay.load(tmp_path)
        proxy.resume()
        assert was_cut.wait(60)
        serve(replay, port=port_of(first.address))
        add(client, range(10, 15))
    assert rows(replay) == list(range(15))


def test_a_checkpoint_has_each_account_in_the_documented_form(serve, connect, tmp_path):
    server = serve(
        jxr.Stateful(jxr.SequenceBuffer(32, length=2, num_envs=2), 0), checkpoint=tmp_path
    )
    add(connect(server, env=1, timeout=30), range(3))
    server.save()
    manifest = json.loads((tmp_path / "jaxreplay-checkpoint.json").read_text())
    [account] = manifest["stateful"]["clients"].values()
    assert account == {"applied": 3, "envs": {"0": 1}, "timeout": 30}


def test_a_client_goes_on_with_a_server_that_has_started_afresh(serve, connect, tmp_path):
    first = serve(new_buffer(), checkpoint=tmp_path / "replay")
    client = connect(first)
    add(client, range(5))
    first.close()
    shutil.rmtree(tmp_path / "replay")
    replay = new_buffer()
    second = serve(replay, port=port_of(first.address), checkpoint=tmp_path / "replay")
    second.publish(0, version=0)
    client.parameters()
    add(client, range(5, 10))
    assert rows(replay) == list(range(5, 10))


def test_a_server_with_other_fields_refuses_the_rows(serve, connect):
    first = serve(new_buffer())
    client = connect(first)
    first.close()
    serve(jxr.Stateful(jxr.fifo(8), np.zeros(2)), port=port_of(first.address))
    with pytest.raises(ValueError, match=r"do not fit the server's buffer, .* float32\[2\]"):
        add(client, range(2))


def test_an_id_from_before_a_restart_names_nothing(serve, connect):
    first = serve(new_buffer())
    client = connect(first)
    add(client, [1])
    old_ids = client.sample(1).ids
    first.close()
    replay = new_buffer()
    serve(replay, port=port_of(first.address))
    add(client, [2])  # It has the same slot and serial number.
    client.update_priorities(old_ids, 5)
    assert replay.contents().trim().priority.tolist() == [1]
    client.update_priorities(client.sample(1).ids, 5)
    assert replay.contents().trim().priority.tolist() == [5]


def test_the_server_saves_when_a_client_can_keep_no_more(serve, connect, tmp_path, monkeypatch):
    monkeypatch.setattr(_outbox, "MAX_KEPT_BYTES", 1000)
    server = serve(new_buffer(), checkpoint=tmp_path)
    client = connect(server)
    for first in range(0, 900, 100):
        add(client, range(first, first + 100))  # Two such chunks take the room.
    assert server.stats().saves == 4
    saved = new_buffer()
    saved.load(tmp_path)
    assert rows(saved) == list(range(800))


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_client_whose_rows_are_safe_can_close_after_the_server(
    has_checkpoint, serve, connect, tmp_path
):
    server = serve(new_buffer(), checkpoint=tmp_path if has_checkpoint else None)
    client = connect(server)
    add(client, range(5))
    server.close()
    client.close()
    assert server.stats().saves == has_checkpoint


def test_a_client_whose_rows_are_not_saved_says_so_when_it_closes(serve, connect, tmp_path):
    server = serve(new_buffer(), checkpoint=tmp_path)
    client = connect(server, timeout=1)
    add(client, range(5))
    kill(server)
    with pytest.raises(ConnectionError, match="No server has answered"):
        client.close()


def test_a_query_keeps_to_its_own_timeout_while_the_server_is_down(serve, connect):
    server = serve(new_buffer())
    client = connect(server, timeout=600)
    server.close()
    with pytest.raises(TimeoutError, match="After 0 s, no server answers at grpc://"):
        client.parameters(timeout=0)


def test_a_signal_handler_may_close_the_server_even_while_jax_traces(serve, connect, tmp_path):
    server = serve(new_buffer(), checkpoint=tmp_path)
    add(connect(server), range(3))
    previous = signal.signal(signal.SIGTERM, lambda *_: server.close())
    try:
        jax.jit(lambda: signal.raise_signal(signal.SIGTERM))()
    finally:
        signal.signal(signal.SIGTERM, previous)
    saved = new_buffer()
    saved.load(tmp_path)
    assert rows(saved) == [0, 1, 2]


def test_a_failed_save_is_reported_and_tried_again(serve, connect, tmp_path, monkeypatch, caplog):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(_outbox, "MAX_KEPT_BYTES", 1)
    replay = new_buffer()
    server = serve(replay, checkpoint=tmp_path)
    client = connect(server)
    with monkeypatch.context() as full_disk:
        full_disk.setattr(_checkpoint, "write", fail)
        add(client, range(5))
        client.add(5)
        with pytest.raises(RuntimeError, match=r"The server cannot save\. .*No space left"):
            client.flush()
    eventually(lambda: server.stats().saves == 2)
    add(client, [6])
    assert rows(replay) == list(range(7))
    assert caplog.text.count("No space left") == 1


def test_a_client_whose_account_has_made_way_is_refused(serve, connect, monkeypatch):
    monkeypatch.setattr(feeder, "MAX_ACCOUNTS", 1)
    server = serve(new_buffer())
    with Proxy(port_of(server.address)) as proxy:
        early = connect(proxy)
        add(early, [1])
        proxy.stall("request")
        [session] = server._roster.sessions.values()
        session.timeout = 0
        eventually(lambda: server.stats().clients == 0)
        add(connect(server), [2])
        proxy.resume()
        with pytest.raises(ConnectionAbortedError, match="has forgotten this client"):
            add(early, [3])


def test_connect_waits_for_a_server_that_is_yet_to_start(serve, connect, threads):
    port = free_port()
    absent = types.SimpleNamespace(address=f"grpc://127.0.0.1:{port}")
    with pytest.raises(ConnectionError, match="No server has answered"):
        connect(absent, timeout=0.2)
    client = threads.submit(connect, absent)
    replay = new_buffer()
    serve(replay, port=port)
    add(client.result(), [1])
    assert rows(replay) == [1]
