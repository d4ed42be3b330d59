"""Agents that learn from jaxreplay's buffers in compiled loops."""

from jaxreplay_agents._envs.catalog import make_env
from jaxreplay_agents._envs.episodes import evaluate
from jaxreplay_agents._envs.interface import Environment
from jaxreplay_agents._learners.bc import BC
from jaxreplay_agents._learners.dqn import DQN
from jaxreplay_agents._learners.iql import IQL
from jaxreplay_agents._learners.networks import Actor, QNetwork
from jaxreplay_agents._learners.r2d2 import R2D2, RecurrentQNetwork
from jaxreplay_agents._learners.sac import SAC
from jaxreplay_agents._learners.td3bc import TD3BC
from jaxreplay_agents._training.gymnasium_loop import GymnasiumTrainer
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents._training.online import OnlineTrainer
from jaxreplay_agents._training.policy import Policy, load_policy
from jaxreplay_agents._training.run import Run

__all__ = [
    "BC",
    "DQN",
    "IQL",
    "R2D2",
    "SAC",
    "TD3BC",
    "Actor",
    "Environment",
    "GymnasiumTrainer",
    "OfflineTrainer",
    "OnlineTrainer",
    "Policy",
    "QNetwork",
    "RecurrentQNetwork",
    "Run",
    "evaluate",
    "load_policy",
    "make_env",
]
