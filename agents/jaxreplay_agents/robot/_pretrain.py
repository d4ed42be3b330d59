"""From log files to a filled buffer and a trained agent, in one call."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, cast

import jax

import jaxreplay as jxr
from jaxreplay._common.disk import PathLike
from jaxreplay.datasets import Episodes
from jaxreplay_agents._base.aliases import PlainBuffer, ReplayState
from jaxreplay_agents._base.checks import require_at_least
from jaxreplay_agents._base.trees import tree_index
from jaxreplay_agents._learners.iql import IQL
from jaxreplay_agents._learners.networks import Actor, bounds_of
from jaxreplay_agents._learners.td3bc import TD3BC
from jaxreplay_agents._learners.transitions import DEFAULT_GAMMA
from jaxreplay_agents._training.curve import Curve
from jaxreplay_agents._training.driver import Progress, drive
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents._training.policy import Policy
from jaxreplay_agents._training.run import Run
from jaxreplay_agents.robot._load import RobotEpisodes, load

_AGENTS: dict[str, type[TD3BC | IQL]] = {"td3bc": TD3BC, "iql": IQL}


class Pretrained(NamedTuple):
    """What `pretrain` returns. Without an agent, the last three are None.

    Attributes:
        episodes: The logs, as `load` gives them.
        buffer: The buffer.
        buffer_state: Its state, which holds every transition.
        trainer: The offline loop. `trainer.agent` is the learner.
        run: Where training ended, and either trainer can go on from.
        policy: Acts and saves. Its `command` is in the robot's units, and its `act` in [-1, 1].
    """

    episodes: RobotEpisodes
    buffer: PlainBuffer
    buffer_state: ReplayState
    trainer: OfflineTrainer | None = None
    run: Run | None = None
    policy: Policy | None = None


def pretrain(
    paths: PathLike | Iterable[PathLike],
    *,
    agent: Literal["td3bc", "iql"] | TD3BC | IQL | None = "td3bc",
    steps: int = 20_000,
    history: int = 1,
    buffer: PlainBuffer | None = None,
    seed: int = 0,
    progress: bool = True,
    **options: Any,
) -> Pretrained:
    """Reads YAML logs, fills a buffer with them, and trains an agent on it.

    Args:
        agent: A name, or an agent whose `Actor` spans -1 to 1. None only fills the buffer.
        steps: How many updates to make.
        history: Above 1, an observation is that many of the latest states, oldest first.
        buffer: The buffer to fill. By default it is uniform, and half of it is left free.
        seed: Decides the first weights and the batches.
        progress: Whether to show bars on standard error.
        options: For `load`.
    """
    require_at_least(1, steps=steps, history=history)
    if not isinstance(agent, TD3BC | IQL | None) and agent not in ("td3bc", "iql"):
        raise ValueError(f'agent must be "td3bc", "iql", a TD3BC, an IQL or None, not {agent!r}.')
    if buffer is not None and history > 1:
        raise ValueError(
            f"history is for the default buffer. Give yours view=NStep(history={history}) instead."
        )
    episodes = load(paths, progress=progress, **options)
    learner = None
    if agent is not None:
        learner = _learner(agent, parts=episodes.steps.action.shape[1])
    if buffer is None:
        buffer = _default_buffer(episodes, history, learner)
    fill_key, key = jax.random.split(jax.random.key(seed))
    filled = episodes.fill(buffer, key=fill_key)
    if learner is None:
        return Pretrained(episodes, buffer, filled)

    trainer = OfflineTrainer(learner, buffer, steps=steps, batch_size=128)
    start = Progress.start([trainer.init(key, filled)])
    *_, end = drive(trainer, start, Curve(), bar=progress)
    run = tree_index(end.runs, 0)
    policy = Policy.from_run(trainer, run, limits=episodes.limits)
    return Pretrained(episodes, buffer, run.buffer_state, trainer, run, policy)


def _learner(agent: str | TD3BC | IQL, parts: int) -> TD3BC | IQL:
    """Returns the agent for actions of so many parts. Raises unless its bounds are -1 and 1."""
    unit_actor = Actor([-1] * parts, [1] * parts)
    if isinstance(agent, str):
        return _AGENTS[agent](unit_actor)
    unit_bounds = bounds_of(unit_actor)
    if bounds_of(agent.network) != unit_bounds:
        raise ValueError(
            f"the agent has {bounds_of(agent.network)}, but a log is scaled to {unit_bounds}. "
            f"Give its Actor those bounds, and pass the robot's own as low= and high=."
        )
    return agent


def _default_buffer(episodes: Episodes, history: int, agent: TD3BC | IQL | None) -> PlainBuffer:
    """Returns a uniform buffer with twice the room that the episodes need."""
    if history == 1:
        return jxr.uniform(2 * episodes.transitions)
    # A `Transition` brings its own discount, so the view must take the agent's.
    gamma = DEFAULT_GAMMA if agent is None else cast(float, agent.gamma)
    view = jxr.NStep(gamma=gamma, history=history)
    return jxr.TrajectoryBuffer(2 * (episodes.transitions + len(episodes) + history), view=view)
