"""The actor processes of an Ape-X run, and the server that they feed.

An actor reads its orders as one line of JSON, and ends when its input does. So it never outlives
the learner, however that ends. It writes a line for each round: the returns of its episodes.
"""

import collections
import json
import os
import subprocess
import sys
import threading
import time
from typing import NamedTuple

import jax
import numpy as np
from tqdm import tqdm

import jaxreplay as jxr
from jaxreplay._common.pytrees import PyTree
from jaxreplay_agents._base.aliases import JsonObject
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._learners.train_state import TrainState

SECONDS_TO_STOP = 3.0  # An actor that has not ended after so long is killed.
LOST_CONNECTION = 75  # The exit status of an actor whose learner was silent, as after Ctrl-Z.

_MAX_FAILURES = 3  # The run ends if an actor fails so often in a row.
_SECONDS_OF_GOOD_WORK = 60


class Orders(NamedTuple):
    """What an actor is told.

    Attributes:
        job: What its program needs to build the trainer and the environments.
        envs: The numbers of its environments, among those of all actors.
        seed: With the version of the first parameters, it decides the actor's randomness.
    """

    address: str
    token: str
    job: JsonObject
    envs: list[int]
    seed: list[int]


class _Actor:
    """One process, and the thread that reads its reports."""

    def __init__(self, module: str, orders: Orders, returns: collections.deque[float]) -> None:
        self.started_at = time.monotonic()
        self.has_reported = False
        self._returns = returns
        environment = os.environ | {
            "JAX_PLATFORMS": "cpu",  # The accelerator is the learner's.
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        self.process = subprocess.Popen(
            [sys.executable, "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,  # Ctrl-C then reaches only the learner, which stops cleanly.
        )
        assert self.process.stdin is not None
        os.write(self.process.stdin.fileno(), json.dumps(orders._asdict()).encode() + b"\n")
        threading.Thread(target=self._read_reports, daemon=True).start()

    def ask_to_stop(self) -> None:
        assert self.process.stdin is not None
        self.process.stdin.close()

    def wait_or_kill(self, deadline: float) -> None:
        try:
            self.process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def _read_reports(self) -> None:
        assert self.process.stdout is not None
        with self.process.stdout as reports:
            for line in reports:
                if line.endswith(b"\n"):  # A kill may cut the last one short.
                    self._returns.extend(json.loads(line))
                    self.has_reported = True


class ActorPool:
    """Serves `replay` to actors that each run `python -m module`, and replaces any that dies."""

    def __init__(
        self,
        replay: jxr.Stateful,
        *,
        module: str,
        job: JsonObject,
        num_actors: int,
        num_envs: int,
        seed: int,
    ) -> None:
        self._server = jxr.serve(replay)
        self._module = module
        self._job = job
        self._envs = [list(range(first, num_envs, num_actors)) for first in range(num_actors)]
        self._seed = seed
        self._actors: dict[int, _Actor] = {}
        self._failures: collections.Counter[int] = collections.Counter()
        self._num_started = 0
        self._returns: collections.deque[float] = collections.deque()

    def publish(self, state: TrainState, version: int) -> None:
        """Publishes the networks, as a list of arrays, since an actor knows their structure."""
        self._server.publish(jax.tree.leaves(networks_of(state)), version)

    def keep_running(self) -> None:
        """Starts each actor that is not running. Raises if one fails again and again."""
        for number in range(len(self._envs)):
            if number not in self._actors:
                self._start(number)
            elif self._actors[number].process.poll() is not None:
                self._note_death(number)
                self._start(number)

    def take_returns(self) -> np.ndarray:
        """Returns float64[ended]: the returns of the episodes reported since the last call."""
        return np.array([self._returns.popleft() for _ in range(len(self._returns))], np.float64)

    def snapshot(self) -> dict[str, PyTree]:
        """Returns nothing to save, since the actors of a resumed run begin new episodes."""
        return {}

    def restore(self, snapshot: dict[str, PyTree]) -> np.ndarray:
        """Returns, as `VectorEpisodes.restore` does, which episodes failed to repeat: none."""
        return np.zeros(0, bool)

    def close(self) -> None:
        for actor in self._actors.values():
            actor.ask_to_stop()
        deadline = time.monotonic() + SECONDS_TO_STOP
        for actor in self._actors.values():
            actor.wait_or_kill(deadline)
        self._server.close()

    def _start(self, number: int) -> None:
        seed = [self._seed, self._num_started]
        self._num_started += 1
        orders = Orders(
            self._server.address, self._server.token, self._job, self._envs[number], seed
        )
        self._actors[number] = _Actor(self._module, orders, self._returns)

    def _note_death(self, number: int) -> None:
        """Counts a failure, unless the actor had worked: for long, or until killed or cut off."""
        actor = self._actors[number]
        actor.ask_to_stop()
        status = actor.process.returncode
        was_killed = status < 0
        was_cut_off = status == LOST_CONNECTION
        has_lasted = time.monotonic() - actor.started_at > _SECONDS_OF_GOOD_WORK
        if actor.has_reported and (was_killed or was_cut_off or has_lasted):
            self._failures[number] = 0
        else:
            self._failures[number] += 1
        cause = f"signal {-status}" if was_killed else f"exit status {status}"
        if self._failures[number] >= _MAX_FAILURES:
            raise InputError(f"actor {number} has failed {_MAX_FAILURES} times, now with {cause}.")
        tqdm.write(f"Actor {number} has ended with {cause}. Another takes its place.", sys.stderr)


def networks_of(state: TrainState) -> TrainState:
    """Returns the part of a state that acting and computing priorities need."""
    return state._replace(optimizer=None, is_warm=None)
