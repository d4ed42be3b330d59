"""Clients and servers in processes of their own: imports, forks, signals and exits.

A process that hangs fails its test by a timeout far shorter than the wait that it must escape.
"""

import gc
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import weakref

import numpy as np
import pytest
from network import TOKEN, Proxy, child, eventually, make_certificate, port_of

import jaxreplay as jxr

PROMPTLY = 15
CLIENT = f"""
import os, sys, time, warnings
warnings.simplefilter("ignore")
from jaxreplay_client import connect
address, token = sys.argv[1], {TOKEN!r}
"""
SERVER = f"""
import os, sys, time, warnings
warnings.simplefilter("ignore")
import numpy as np, jaxreplay as jxr
server = jxr.serve(jxr.Stateful(jxr.fifo(8), 0), token={TOKEN!r})
"""


def client_process(server, code):
    return child("-c", CLIENT + textwrap.dedent(code), server.address)


def rows(replay):
    return replay.contents().trim().data.tolist()


def test_a_client_imports_only_numpy_and_pyarrow_and_flushes_when_left_open(serve):
    replay = jxr.Stateful(jxr.uniform(8), 0)
    server = serve(replay)
    server.publish({"w": np.ones(2)}, version=1)
    code = """
        class OnlyNumpyAndPyarrow:
            def find_spec(self, name, *_):
                top = name.partition(".")[0]
                if top not in {"numpy", "pyarrow", "jaxreplay_client", *sys.stdlib_module_names}:
                    raise ModuleNotFoundError(name)

        assert not {"jax", "jaxreplay"} & set(sys.modules)
        sys.meta_path.insert(0, OnlyNumpyAndPyarrow())
        client = connect(address, token=token)
        client.add(client.parameters()[1])
        client.flush()
        client.add(client.sample(2).data + 1)
    """
    with client_process(server, code) as actor:
        assert actor.wait(60) == 0
    assert rows(replay) == [1, 2, 2]
    assert server.stats().clients == 0


def test_a_forked_client_gets_an_error_and_its_parent_goes_on(serve):
    replay = jxr.Stateful(jxr.fifo(8), 0)
    code = """
        with connect(address, token=token) as client:
            client.add(1)
            if os.fork() == 0:
                for call in client.flush, client.parameters, lambda: connect(address, token=token):
                    try:
                        call()
                    except RuntimeError as error:
                        print(error)
                sys.exit(3)
            client.add(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    with client_process(serve(replay), code) as actor:
        assert actor.communicate(timeout=60)[0].count("get_context('spawn')") == 3
    assert rows(replay) == [1, 3]


def test_a_process_that_forks_before_it_connects_may_connect(serve):
    replay = jxr.Stateful(jxr.fifo(8), 0)
    code = """
        is_parent = os.fork() != 0
        with connect(address, token=token) as client:
            client.add(int(is_parent))
        if is_parent:
            os.wait()
    """
    with client_process(serve(replay), code) as actor:
        assert actor.wait(60) == 0
    assert sorted(rows(replay)) == [0, 1]


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_client_left_open_in_a_child_of_multiprocessing_loses_no_row(serve, method):
    replay = jxr.Stateful(jxr.fifo(8), 0)
    code = f"""
        import multiprocessing
        act = "import jaxreplay_client; jaxreplay_client.connect(address, token=token).add([1, 2])"
        arguments = act, dict(address=address, token=token)
        multiprocessing.get_context({method!r}).Process(target=exec, args=arguments).start()
    """
    with client_process(serve(replay), code) as parent:
        assert parent.wait(60) == 0
    assert rows(replay) == [1, 2]


@pytest.mark.slow
def test_a_fork_of_the_learner_can_end():
    code = "print(os.waitstatus_to_exitcode(os.wait()[1])) if os.fork() else sys.exit(3)"
    with child("-c", SERVER + code) as learner:
        assert learner.communicate(timeout=60)[0] == "3\n"


@pytest.mark.parametrize(
    "call", ["client.flush()", "client.parameters()", "client.close()", "pass"]
)
@pytest.mark.parametrize("block", ["with client:", "if True:"])
def test_ctrl_c_ends_a_client_whose_server_has_fallen_silent(serve, call, block):
    code = f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.stderr = sys.stdout
        client = connect(address, token=token, timeout=600)
        print(flush=True)
        input()
        {block}
            client.add(1)
            print(flush=True)
            {call}
            time.sleep(600)
    """
    server = serve(jxr.Stateful(jxr.fifo(8), 0))
    with Proxy(port_of(server.address)) as proxy, client_process(proxy, code) as actor:
        actor.stdout.readline()
        proxy.stall("request", "reply")
        print(file=actor.stdin, flush=True)
        actor.stdout.readline()
        time.sleep(0.2)
        actor.send_signal(signal.SIGINT)
        assert actor.wait(PROMPTLY) == -signal.SIGINT
        assert actor.stdout.read().count("has stopped with 1 rows that may be lost") == 1


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["server.close()", "pass"])
def test_a_learner_ends_though_a_client_has_stalled_within_a_reply(ending, connect, threads):
    code = f"""
server.publish(np.zeros(2**23), version=0)
print(server.address, flush=True)
input()
{ending}
"""
    with child("-c", SERVER + code) as learner, Proxy(port_of(learner.stdout.readline())) as proxy:
        client = connect(proxy, timeout=600)
        proxy.stall("reply")
        threads.submit(client.parameters)
        time.sleep(0.5)
        print(file=learner.stdin, flush=True)
        assert learner.wait(PROMPTLY) == 0
        client.close()


@pytest.mark.slow
def test_a_client_that_was_suspended_past_its_timeout_goes_on_with_a_new_episode(serve):
    replay = jxr.Stateful(jxr.SequenceBuffer(32, length=2), 0)
    server = serve(replay)
    code = """
        with connect(address, token=token, timeout=2) as client:
            client.add([1, 2])
            input()
            client.add([3, 4])
    """
    with client_process(server, code) as actor:
        eventually(lambda: server.stats().rows == 2)
        actor.send_signal(signal.SIGSTOP)
        eventually(lambda: server.stats().clients == 0)
        actor.send_signal(signal.SIGCONT)
        actor.communicate("\n", timeout=60)
        assert actor.returncode == 0
    assert np.unique(replay.sample(64).data, axis=0).tolist() == [[1, 2], [3, 4]]


def test_a_closed_server_lets_go_of_its_buffer(connect):
    replay = jxr.Stateful(jxr.fifo(8), 0)
    with jxr.serve(replay, token=TOKEN) as server, connect(server) as client:
        client.add(1)
        client.sample(1, timeout=60)
    reference = weakref.ref(replay)
    del replay, server

    def is_freed():
        gc.collect()
        return reference() is None

    eventually(is_freed, seconds=PROMPTLY)


@pytest.mark.slow
@pytest.mark.parametrize("has_tls", [False, True])
def test_a_server_on_all_interfaces_is_reached_at_another_address(has_tls, tmp_path):
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c"]
    network = "ip link set lo up && ip address add 10.1.2.3 dev lo"
    if not shutil.which("unshare") or subprocess.run([*isolated, network]).returncode:
        pytest.skip("needs a network namespace of its own")
    tls = list(map(str, make_certificate(tmp_path, host="10.1.2.3"))) if has_tls else None
    code = f"""
        import socket, jaxreplay as jxr, jaxreplay_client
        replay, tls = jxr.Stateful(jxr.fifo(8), 0), {tls}
        with jxr.serve(replay, host="0.0.0.0", tls=tls, insecure=not tls) as server:
            address = server.address.replace(f"//{{socket.gethostname()}}:", "//10.1.2.3:")
            with jaxreplay_client.connect(address, token=server.token, ca=tls and tls[0]) as client:
                client.add(7)
        print(address.rpartition(":")[0], replay.pop(1).data)
    """
    command = [*isolated, network + ' && "$0" -c "$1"', sys.executable, textwrap.dedent(code)]
    scheme = "grpc+tls" if has_tls else "grpc"
    assert subprocess.check_output(command, text=True) == f"{scheme}://10.1.2.3 [7]\n"
