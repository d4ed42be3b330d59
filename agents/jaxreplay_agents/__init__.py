"""Agents that learn from jaxreplay's buffers in compiled loops."""

from jaxreplay_agents._dqn import DQN
from jaxreplay_agents._envs import Environment, make_env
from jaxreplay_agents._episodes import evaluate
from jaxreplay_agents._networks import QNetwork
from jaxreplay_agents._offline import OfflineTrainer
from jaxreplay_agents._online import OnlineTrainer
from jaxreplay_agents._policy import Policy, load_policy
from jaxreplay_agents._run import Run

__all__ = [
    "DQN",
    "Environment",
    "OfflineTrainer",
    "OnlineTrainer",
    "Policy",
    "QNetwork",
    "Run",
    "evaluate",
    "load_policy",
    "make_env",
]
