"""From a robot's navigation logs in YAML to episodes, a filled buffer and a pretrained agent."""

from jaxreplay_agents.robot._defaults import default_reward, default_state
from jaxreplay_agents.robot._load import RobotEpisodes, load, to_command
from jaxreplay_agents.robot._pretrain import Pretrained, pretrain

__all__ = [
    "Pretrained",
    "RobotEpisodes",
    "default_reward",
    "default_state",
    "load",
    "pretrain",
    "to_command",
]
