"""Agents that learn from jaxreplay's buffers in compiled loops."""

from jaxreplay_agents._envs.catalog import make_env
from jaxreplay_agents._envs.episodes import evaluate
from jaxreplay_agents._envs.interface import Environment
from jaxreplay_agents._learners.dqn import DQN
from jaxreplay_agents._learners.iql import IQL
from jaxreplay_agents._learners.networks import Actor, QNetwork
from jaxreplay_agents._learners.policy import Policy, load_policy
from jaxreplay_agents._learners.td3bc import TD3BC
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents._training.online import OnlineTrainer
from jaxreplay_agents._training.run import Run

__all__ = [
    "DQN",
    "IQL",
    "TD3BC",
    "Actor",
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
