"""Each client of a trajectory or sequence buffer has an environment to itself."""

import functools
import time

import jax
import numpy as np
import pytest
from network import Proxy, eventually, port_of

import jaxreplay as jxr

# All observations are equal, so only the server can keep two clients' steps apart.
STEP = jxr.Step(0, 0, 0.0, 0, False, False)
WHOLE_STEPS = jxr.Sequences(1)  # Unlike a transition, it shows whether a step was truncated.


@pytest.fixture
def replay():
    return jxr.Stateful(jxr.TrajectoryBuffer(32, num_envs=2, view=WHOLE_STEPS), STEP)


def add(client, *actions):
    for action in actions:
        client.add(STEP._replace(action=action))
    client.flush()


def episodes(replay):
    """Returns each environment's actions, with a bar after each that ended an episode."""
    batch = replay.contents().trim()
    actions, ends = batch.data.action[:, 0], batch.data.truncated[:, 0]
    texts = ["", ""]
    for slot, action, is_last in zip(batch.ids.slot, actions, ends, strict=True):
        texts[slot // 16] += f"{action}|" if is_last else f"{action}"
    return texts


def test_clients_take_the_environment_that_they_name_or_a_free_one(replay, serve, connect):
    server = serve(replay)
    reader, named, unnamed, late = (connect(server, env=env) for env in (None, 0, None, None))
    add(unnamed, 1, 2)
    add(named, 3, 4)
    assert episodes(replay) == ["34", "12"]
    assert reader.sample(1).valid.all()
    with pytest.raises(ValueError, match="env=1 is taken by another client"):
        connect(server, env=1)
    with pytest.raises(ValueError, match="env is 2, but must be from 0 to 1"):
        connect(server, env=2)
    with pytest.raises(ValueError, match="No environment is free"):
        add(late, 5)
    assert episodes(replay) == ["34", "12"]


def test_an_episode_ends_whenever_its_environment_changes_hands(replay, serve, connect):
    replay.add(STEP, env=1)
    server = serve(replay)
    with connect(server, env=1) as client:
        add(client, 1, 2)
    assert episodes(replay) == ["", "0|12|"]
    add(connect(server, env=1), 3)
    assert episodes(replay) == ["", "0|12|3"]


@pytest.mark.parametrize("method", ["add", "offer"])
@pytest.mark.parametrize("timeout", [None, 60])
def test_the_learner_cannot_add_to_an_environment_that_a_client_holds(
    replay, serve, connect, method, timeout
):
    add_locally = functools.partial(getattr(replay, method), timeout=timeout)
    pair = jax.tree.map(lambda field: np.array([field, field]), STEP)
    add_locally(STEP, env=0)
    with connect(serve(replay)) as client:
        add(client, 1)
        for steps, env in (STEP, 0), (pair, None), (pair, np.array([1, 0])):
            with pytest.raises(ValueError, match="A client of the server writes to environment 0"):
                add_locally(steps, env=env)
        add_locally(STEP, env=1)
        add_locally(pair, mask=np.array([False, True]))
        add(client, 2)
    add_locally(STEP, env=0)
    assert episodes(replay) == ["0|12|0", "00"]


def test_no_sequence_joins_the_records_of_two_clients(serve, connect):
    replay = jxr.Stateful(jxr.SequenceBuffer(32, length=2), 0)
    server = serve(replay)
    for first in 0, 10:
        with connect(server) as client:
            client.add([first, first + 1])
    assert np.unique(replay.sample(64).data, axis=0).tolist() == [[0, 1], [10, 11]]


@pytest.mark.parametrize("how", ["load", "assign"])
def test_no_episode_goes_on_from_a_state_that_was_put_back(how, replay, serve, connect, tmp_path):
    client = connect(serve(replay))
    add(client, 1, 2)
    replay.save(tmp_path)
    state = replay.state
    add(client, 3)
    if how == "load":
        replay.load(tmp_path)
    else:
        replay.state = state
    add(client, 4, 5)
    assert episodes(replay) == ["12|45", ""]


def test_heartbeats_keep_an_idle_client_and_a_silent_one_makes_way(replay, serve, connect):
    server = serve(replay)
    idle = connect(server, env=0, timeout=2)
    add(idle, 1)
    with Proxy(port_of(server.address)) as proxy:
        silent = connect(proxy, env=1, timeout=2)
        add(silent, 2)
        proxy.stall("request", "reply")
        time.sleep(0.1)  # A heartbeat may have been on its way.
        add(connect(server), 3)  # This waits for the environment.
        eventually(lambda: silent._sender._failure)
        with pytest.raises(ConnectionError, match=r"No server has answered at .* for 2 s"):
            silent.add(STEP)
    add(idle, 4)
    assert episodes(replay) == ["14", "2|3"]


def test_the_checkpoint_records_who_holds_which(replay, serve, connect, tmp_path):
    first = serve(replay, checkpoint=tmp_path)
    with Proxy(port_of(first.address)) as proxy:
        holder = connect(proxy, env=1)
        add(holder, 1, 2)
        first.close()
        proxy.stall("request")
        restarted = jxr.Stateful(replay.buffer, STEP)
        second = serve(restarted, port=port_of(first.address), checkpoint=tmp_path)
        with pytest.raises(ValueError, match="env=1 is taken"):
            connect(second, env=1)
        proxy.resume()
        add(holder, 3)
        assert episodes(restarted) == ["", "123"]
        holder.close()
    restarted.load(tmp_path)
    assert episodes(restarted) == ["", "123|"]


@pytest.mark.slow
def test_each_source_of_a_mix_has_its_own_environments(serve, connect):
    mixed = jxr.Mixed([jxr.TrajectoryBuffer(16, view=WHOLE_STEPS)] * 2)
    replay = jxr.Stateful(mixed, (STEP, STEP))
    server = serve(replay)
    with connect(server) as robot, connect(server) as demonstrator:
        demonstrator.add(STEP._replace(action=2), source=1)
        robot.add(STEP._replace(action=1))
    steps = [replay.contents(source=source).trim().data for source in (0, 1)]
    assert [(each.action.item(), each.truncated.item()) for each in steps] == [(1, True), (2, True)]
