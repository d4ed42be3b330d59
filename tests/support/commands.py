"""Running the command line in a scratch folder, and reading what a run wrote."""

import csv
import json
import signal
from pathlib import Path

import gymnasium
import numpy as np

from jaxreplay_agents._training import driver
from jaxreplay_agents.cli import main

TINY = "--set hidden=4 --set curve_episodes=1 --set curve_points=4"


def said(capsys, command, status=0):
    assert main(command.split()) == status
    return "".join(capsys.readouterr())


def summary_of(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def metrics_of(folder):
    return list(csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines()))


def column(folder, name):
    return [float(row[name] or "nan") for row in metrics_of(folder)]


def arrays_of(path):
    with np.load(path) as file:
        return {name: array for name, array in file.items() if name != "header"}


def before_chunk(monkeypatch, number, act=lambda: signal.raise_signal(signal.SIGTERM)):
    """Calls `act` once, as that chunk of a run begins. By default it stops the run."""
    advance, calls = driver._advance, iter(range(1, 10**6))

    def counted(*args):
        if next(calls) == number:
            act()
        return advance(*args)

    monkeypatch.setattr(driver, "_advance", counted)


def register(monkeypatch, obs_space, action_space, observe, pay=lambda action: 0.0, length=3):
    """Registers `Tiny-v0`, whose episodes have `length` steps. Returns the actions that it gets."""
    received = []

    class Tiny(gymnasium.Env):
        def __init__(self):
            self.observation_space, self.action_space = obs_space, action_space

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.time = 0
            return observe(0), {}

        def step(self, action):
            received.append(np.array(action))
            self.time += 1
            return observe(self.time), float(pay(action)), self.time == length, False, {}

    spec = gymnasium.envs.registration.EnvSpec("Tiny-v0", Tiny)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    return received
