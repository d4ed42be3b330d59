"""Environments that an actor's process can import. Each leaves a file named for that process."""

import os
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

IS_ACTOR = sys.argv[0].endswith("actor_main.py")


class Match(gymnasium.Env):
    """Shows 0 or 1, and pays 1 for that action. An episode has four steps."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, fault=None):
        self.fault = fault if IS_ACTOR else None
        if IS_ACTOR:
            print("This is no report.")
            Path(f"actor-{os.getpid()}").touch()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._show(), {}

    def step(self, action):
        if self.fault == "raises":
            raise ZeroDivisionError
        if self.fault == "hangs":
            time.sleep(600)
        reward = np.nan if self.fault == "nan" else float(action == self.shown)
        self.time += 1
        return self._show(), reward, self.time == 4, False, {}

    def _show(self):
        self.shown = self.np_random.integers(2)
        return np.float32([self.shown])


gymnasium.register("Match-v0", Match)
gymnasium.register("Raises-v0", Match, kwargs={"fault": "raises"})
gymnasium.register("Hangs-v0", Match, kwargs={"fault": "hangs"})
gymnasium.register("NaN-v0", Match, kwargs={"fault": "nan"})
