"""What is wrong gets an error that names the cause, and changes nothing."""

import json
import pickle
import random
import types

import numpy as np
import pytest
from network import TOKEN, free_port, make_certificate, port_of
from pyarrow import flight

import jaxreplay as jxr
import jaxreplay_client
from jaxreplay_client import _messages, _protocol

ROW = {"obs": np.zeros(2, np.float32), "action": np.uint8(0)}
CALLER = {"client": "raw", "timeout": 60.0, "wait": 1.0, "env": None}
SYNC = {"start": None, "applied": 0, "first": 0, "source": 0}
SYNC |= {"wants_save": False, "is_leaving": False}
HEADER = {"protocol": 1, "caller": CALLER, "sync": SYNC}
COLUMNS = {("items", name): np.stack([field]) for name, field in ROW.items()}


@pytest.fixture
def replay():
    return jxr.Stateful(jxr.prioritized(8), ROW)


@pytest.fixture
def server(serve, replay):
    return serve(replay)


def send(server, action, body):
    """Returns the header of the reply to a request that no client has checked."""
    proof = b"authorization", _protocol.authorization(TOKEN).encode()
    options = flight.FlightCallOptions(headers=[proof])
    [result] = flight.FlightClient(server.address).do_action(flight.Action(action, body), options)
    return _messages.decode(result.body).header


def test_the_client_refuses_each_add_that_a_stateful_refuses(server, replay, connect):
    client = connect(server)
    two = {"obs": np.zeros((2, 2)), "action": [1, 2]}
    cases = [
        ({"obs": ROW["obs"]}, {}, r'items\["action"\] is missing'),
        (ROW | {"action": None}, {}, r'items\["action"\] is (missing|array\(None)'),
        (ROW | {"more": 1}, {}, r'items\["more"\] is not a field'),
        (np.zeros(2), {}, "is missing"),
        (ROW | {"obs": np.zeros(3)}, {}, r'items\["obs"\] has shape \(3,\), .* stores \(2,\)'),
        (ROW | {"obs": 0.0}, {}, r'items\["obs"\] has shape \(\)'),
        (ROW | {"obs": np.zeros((1, 2))}, {}, "Give every field the same rows"),
        (two | {"action": [1, 2, 3]}, {}, "Give every field the same rows"),
        (ROW | {"obs": [[1], [1, 2]]}, {}, "is not an array of one shape"),
        (ROW | {"obs": ["a", "b"]}, {}, "must be numbers"),
        (ROW | {"obs": [1e300, 0]}, {}, "does not fit float32"),
        (ROW | {"obs": [1j, 0]}, {}, "would truncate it"),
        (ROW | {"action": 1.0}, {}, "would truncate it"),
        (ROW | {"action": 256}, {}, "holds 256, which does not fit uint8"),
        (ROW | {"action": np.int8(-1)}, {}, "holds -1, which does not fit uint8"),
        (ROW, {"priority": np.nan}, "priority holds nan"),
        (ROW, {"priority": 1e300}, "does not fit float32"),
        (two, {"priority": [1, -1]}, "priority holds -1, but must be at least 0"),
        (two, {"priority": [1, 2, 3]}, r"must be a scalar or of shape \(2,\)"),
        (two, {"mask": [1, 0]}, "mask must be boolean"),
        (ROW, {"version": 2**31}, "does not fit int32"),
        (ROW, {"source": 1}, "source must be from 0 to 0"),
        (ROW, {"timeout": -1}, "timeout must be a number of seconds"),
        (ROW, {"bucket": 0}, "but got bucket="),
        (ROW, {"env": 0}, "Pass it to connect"),
    ]
    for items, options, message in cases:
        with pytest.raises((ValueError, TypeError), match=message) as at_client:
            client.add(items, **options)
        with pytest.raises(at_client.type):
            replay.add(items, **options)
    client.add(two, priority=[np.nan, 3], mask=[False, True])
    client.flush()
    assert replay.contents().trim().data["action"].tolist() == [2]


def test_an_add_without_what_its_buffer_needs_is_refused_at_once(serve, connect):
    with pytest.raises(ValueError, match="add needs priority="):
        connect(serve(jxr.Stateful(jxr.top_k(8), 0))).add(1)
    with pytest.raises(TypeError, match="has buckets, so add needs bucket="):
        connect(serve(jxr.Stateful(jxr.Bucketed(jxr.fifo(8), 2), 0))).add(1)


def test_the_server_checks_all_that_a_faulty_client_sends(server, replay):
    def message(header=HEADER, columns=COLUMNS, **sync):
        return _messages.encode(header | {"sync": SYNC | sync}, columns)

    def with_table(*table):
        text = json.dumps([HEADER, table]).encode()
        return len(text).to_bytes(4, "little") + text

    cases = [
        (message(HEADER | {"protocol": 2}), "The client speaks protocol 2, and the server 1"),
        (message(HEADER | {"caller": CALLER | {"timeout": np.inf}}), "timeout must be above 0"),
        (message(HEADER | {"caller": CALLER | {"client": "x" * 99}}), "no valid client"),
        (message(columns=COLUMNS | {("items", "action"): np.zeros(1)}), "do not fit the server's"),
        (message(columns=COLUMNS | {("items", "obs"): np.zeros((2, 2), "f4")}), "do not fit"),
        (message(columns=COLUMNS | {("priority",): np.float32([np.nan])}), "must be finite"),
        (message(columns={}), "do not fit"),
        (message(first=-1), "first must be at least 0"),
        (message(source=1), "source must be at most 0"),
        (message(applied="0"), "no valid applied"),
        (message()[:-1], "is damaged"),
        (with_table([["items"], "object", [1]]), "is damaged"),
        (with_table([["items"], "uint8", [2**50]]), "is damaged"),
        (with_table([["items"], "uint8", [-1]]), "is damaged"),
        (pickle.dumps(ROW), "is damaged"),
        (bytes(_protocol.MAX_MESSAGE_BYTES + 1), "the limit is 67,108,864"),
    ]
    for body, expected in cases:
        assert expected in send(server, "sync", body)["message"]
    assert "no action 'run'" in send(server, "run", message())["message"]
    assert server.stats() == (0, 0, 0, 0, 0, None)

    while send(server, "sync", message())["applied"] == 0:
        pass
    assert send(server, "sync", message())["applied"] == 1
    assert len(replay) == 1


def test_a_message_with_random_damage_is_decoded_or_refused():
    body = _messages.encode(HEADER, COLUMNS)
    rng = random.Random(0)
    errors = set()
    for _ in range(3000):
        damaged = bytearray(body)
        damaged[rng.randrange(len(body))] = rng.choice(b'-0129[]{}",.e\xff')
        try:
            _messages.decode(damaged)
        except ValueError as error:
            errors.add(str(error))
    assert errors == {"The message is damaged, or is not one of jaxreplay's."}


def test_samples_updates_rows_and_clients_have_limits(server, replay, connect, monkeypatch):
    replay.add(ROW)
    client = connect(server)
    with pytest.raises(ValueError, match=r"at most 268,435,456 bytes, which is 7,895,160 rows"):
        client.sample((2**15, 2**15))
    with pytest.raises(ValueError, match="n must be at least 1"):
        client.sample(0)
    ids = client.sample(2).ids
    with pytest.raises(ValueError, match="the limit is 67,108,864"):
        client.update_priorities(np.repeat(ids, 2**21), 1.0)
    with pytest.raises(ValueError, match=r"priorities\[1\] is -1"):
        client.update_priorities(ids, [1, -1])
    with pytest.raises(ValueError, match="ids must be the ids of a batch"):
        client.update_priorities([0, 1], [1, 1])
    with pytest.raises(ValueError, match=r"A row takes 67,108,872 bytes"):
        jxr.serve(jxr.Stateful(jxr.fifo(1), np.zeros(2**26, np.uint8), storage=jxr.HostStorage()))

    monkeypatch.setattr(_protocol, "MAX_CLIENTS", 2)
    connect(server)
    with pytest.raises(ConnectionRefusedError, match="2 clients, which is its limit"):
        connect(server)
    client.close()
    assert connect(server).dropped == 0


def test_every_call_needs_the_token_and_nothing_shows_it(server, connect, capfd):
    with pytest.raises(PermissionError, match="has another token") as refusal:
        jaxreplay_client.connect(server.address, token="wröng\n")
    with pytest.raises(flight.FlightUnauthenticatedError):
        list(flight.FlightClient(server.address).list_flights())
    assert server.stats().clients == 0
    shown = f"{refusal.value} {server!r} {connect(server)!r} {server.stats()} {capfd.readouterr()}"
    assert TOKEN not in shown
    assert "wröng" not in shown


def test_the_token_is_that_of_the_environment_or_else_random(replay, monkeypatch):
    monkeypatch.delenv("JAXREPLAY_TOKEN", raising=False)
    with jxr.serve(replay) as first, pytest.raises(ValueError, match="or set JAXREPLAY_TOKEN"):
        jaxreplay_client.connect(first.address)
    with jxr.serve(replay) as second:
        assert second.token != first.token
        assert len(second.token) > 40
    monkeypatch.setenv("JAXREPLAY_TOKEN", "shared")
    with jxr.serve(replay) as third, jaxreplay_client.connect(third.address):
        assert (third.token, third.stats().clients) == ("shared", 1)


def test_a_proxy_for_the_web_is_not_used(server, connect, monkeypatch):
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{free_port()}")
    connect(server, timeout=5)
    assert server.stats().clients == 1


def test_tls_needs_the_right_certificate_and_name(replay, serve, connect, tmp_path):
    certificate, key = make_certificate(tmp_path)
    other, other_key = make_certificate(tmp_path, "other", host="127.0.0.2")
    with pytest.raises(OSError, match="the key is not the certificate's"):
        serve(replay, tls=(certificate, other_key))
    misnamed = serve(replay, tls=(other, other_key))
    with misnamed, pytest.raises(ConnectionError, match="not in peer certificate"):
        connect(misnamed, ca=other)
    with serve(replay) as plain, pytest.raises(ValueError, match="has no TLS"):
        connect(plain, ca=certificate)

    server = serve(replay, tls=(certificate.read_bytes(), key.read_text()))
    with pytest.raises(ConnectionError, match="certificate verify failed"):
        connect(server, ca=other)
    with pytest.raises(ValueError, match="ca holds no certificate in the PEM format"):
        connect(server, ca=key)
    without_tls = types.SimpleNamespace(address=server.address.replace("+tls", ""))
    with pytest.raises(ConnectionError, match=r"has the scheme grpc\+tls"):
        connect(without_tls, timeout=0.5)
    with connect(server, ca=str(certificate)) as client:
        client.add(ROW)
    assert len(replay) == 1


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "10.0.0.1", "learner"])
def test_a_host_that_others_can_reach_needs_tls(replay, host):
    with pytest.raises(ValueError, match=r"pass tls=.* insecure=True"):
        jxr.serve(replay, host=host)


def test_a_server_that_cannot_start_leaves_the_buffer_as_it_was(server, replay, tmp_path):
    with pytest.raises(RuntimeError, match="has a server already"):
        jxr.serve(replay)
    other = jxr.Stateful(jxr.prioritized(8), ROW)
    other.save(tmp_path / "empty")
    other.save(tmp_path / "with_extras", extras={"step": 1})
    other.add(ROW)
    with pytest.raises(OSError, match="the port is taken"):
        jxr.serve(other, port=port_of(server.address), checkpoint=tmp_path / "empty")
    with pytest.raises(ValueError, match="has extras, which the server's saves would delete"):
        jxr.serve(other, checkpoint=tmp_path / "with_extras")
    with pytest.raises(FileExistsError, match="is not a jaxreplay checkpoint"):
        jxr.serve(other, checkpoint=tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        jxr.serve(other, checkpoint=tmp_path / "file" / "replay")
    rival = jxr.serve(jxr.Stateful(other.buffer, ROW), checkpoint=tmp_path / "empty")
    with rival, pytest.raises(BlockingIOError, match="Another server keeps its checkpoint here"):
        jxr.serve(other, checkpoint=tmp_path / "empty")
    with jxr.serve(other):
        assert len(other) == 1


def test_extras_cannot_be_saved_where_the_server_would_delete_them(tmp_path):
    replay = jxr.Stateful(jxr.fifo(8), 0)
    with jxr.serve(replay, checkpoint=tmp_path / "served"):
        replay.save(tmp_path / "own", extras={"step": 1})
        with pytest.raises(ValueError, match="whose next save would delete the extras"):
            replay.save(tmp_path / "own" / ".." / "served", extras={"step": 1})
    replay.save(tmp_path / "served", extras={"step": 2})
    assert jxr.saving.load_extras(tmp_path / "served", {"step": 0}) == {"step": 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"address": "127.0.0.1:1"}, "address must be grpc://host:port"),
        ({"address": "grpc://127.0.0.1"}, "address must be grpc://host:port"),
        ({"token": ""}, "token must be a string that is not empty"),
        ({"when_full": "block"}, "when_full must be 'wait' or 'drop'"),
        ({"timeout": None}, "timeout must be above 0 and at most 86400"),
        ({"env": 1.0}, "env must be an integer"),
        ({"env": 0}, "only a trajectory or sequence buffer has environments"),
    ],
)
def test_a_bad_argument_of_connect_is_named(server, options, message):
    with pytest.raises(ValueError, match=message):
        jaxreplay_client.connect(**{"address": server.address, "token": TOKEN} | options)


def test_what_is_closed_says_so(server, connect):
    client = connect(server)
    with pytest.raises(ValueError, match="has no checkpoint"):
        server.save()
    with pytest.raises(TypeError, match="cannot be copied or sent"):
        pickle.dumps(client)
    for closable in client, client, server, server:
        closable.close()
    for call in lambda: client.add(ROW), client.parameters, lambda: server.publish(0, 0):
        with pytest.raises(RuntimeError, match="is closed"):
            call()
