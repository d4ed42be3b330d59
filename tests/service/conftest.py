import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from network import TOKEN

import jaxreplay as jxr
import jaxreplay_client


@pytest.fixture
def on_exit():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(on_exit):
    return lambda replay, **options: on_exit.enter_context(
        jxr.serve(replay, token=TOKEN, **options)
    )


@pytest.fixture
def connect(on_exit):
    """Connects to a server or a proxy. At the test's end, the client leaves as after Ctrl-C."""

    def connect(server, **options):
        client = jaxreplay_client.connect(server.address, token=TOKEN, **options)
        on_exit.callback(client.__exit__, KeyboardInterrupt, KeyboardInterrupt(), None)
        return client

    return connect


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)
