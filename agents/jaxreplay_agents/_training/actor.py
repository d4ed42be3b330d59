"""An actor of Ape-X: it acts with the learner's latest parameters, and prioritizes its steps."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as jxr
import jaxreplay_client
from jaxreplay._common.jit import typed_jit
from jaxreplay_agents._base.actions import Actions
from jaxreplay_agents._base.aliases import Observation, Params
from jaxreplay_agents._base.trees import tree_index
from jaxreplay_agents._envs.vector import VectorEpisodes
from jaxreplay_agents._learners.dqn import DQN
from jaxreplay_agents._learners.train_state import TrainState
from jaxreplay_agents._training.actor_pool import Orders, networks_of
from jaxreplay_agents._training.apex import STEPS_PER_ROUND, ApexTrainer
from jaxreplay_agents._training.gymnasium_loop import SEED_RANGE

if TYPE_CHECKING:
    from gymnasium.vector import VectorEnv

# The replacement of an actor that was killed waits so long for its environments.
_CLIENT_TIMEOUT = 10


def act(trainer: ApexTrainer, envs: "VectorEnv", orders: Orders) -> Iterator[list[float]]:
    """Feeds the learner for ever. After each round, it yields the returns of the ended episodes."""
    agent = cast(DQN, trainer.agent)
    epsilons = jnp.asarray(epsilon_ladder(trainer)[orders.envs])
    # A client writes the steps of one environment, so that they stay in order.
    clients = [_connect(orders) for _ in orders.envs]
    arrays, version = clients[0].parameters()
    random = np.random.default_rng([*orders.seed, version])
    env_seed, key_seed = random.integers(*SEED_RANGE, size=2).tolist()
    episodes = VectorEpisodes(envs, env_seed, memory=None)
    key = jax.random.key(key_seed)
    structure = jax.tree.structure(networks_of(jax.eval_shape(agent.init, key, episodes.obs)))
    step_numbers = itertools.cycle(range(trainer.noise_steps))

    while True:
        # Take a round of steps.
        networks = jax.device_put(jax.tree.unflatten(structure, arrays.values()))
        taken = []
        returns: list[float] = []
        for step in itertools.islice(step_numbers, STEPS_PER_ROUND):
            key, actions = _explore(
                trainer, networks.params, key, episodes.obs, episodes.actions, epsilons, step
            )
            steps, _, ended = episodes.step(np.asarray(actions), memory=None)
            taken.append(steps)
            returns += ended.tolist()
        steps = jax.tree.map(lambda *by_time: np.stack(by_time, axis=1), *taken)
        errors = np.asarray(initial_priorities(trainer, networks, key, steps))
        priorities = np.where(np.isfinite(errors), errors, 1)  # The learner reports a NaN.

        # Send them once the last round's are in, so that the learner's pace holds this back.
        for env, client in enumerate(clients):
            client.flush()
            own_steps = trainer._to_store(tree_index(steps, env), memory=None)
            client.add(own_steps, priority=priorities[env], version=version)
        yield returns
        arrays, version = clients[0].parameters()


def epsilon_ladder(trainer: ApexTrainer) -> np.ndarray:
    """Returns each environment's epsilon. They fall geometrically, from the first to the final."""
    first, final = np.array([trainer.epsilon, trainer.final_epsilon])
    rung = np.linspace(0, 1, trainer.num_envs)
    return first ** (1 - rung) * final**rung


@typed_jit()
def initial_priorities(
    trainer: ApexTrainer, networks: TrainState, key: jax.Array, steps: jxr.Step
) -> jax.Array:
    """Returns the priority that the learner would give each of [envs, time] steps.

    The last steps of a round lack their successors, so their targets have fewer rewards.
    """
    agent = cast(DQN, trainer.agent)
    num_envs, length = steps.reward.shape
    steps = trainer._with_clipped_rewards(steps)
    view = cast(jxr.NStep, cast(jxr.TrajectoryBuffer, trainer.buffer).view)
    capacity = num_envs * (2 * length + view.n)  # Each step may be an episode of its own.
    buffer = jxr.TrajectoryBuffer(capacity, num_envs=num_envs, view=jxr.NStep(view.n, view.gamma))
    by_time = jax.tree.map(lambda field: field.swapaxes(0, 1), steps)
    example = jax.tree.map(lambda field: field[0, 0], steps)
    state, receipt = buffer.offer(buffer.init(example), by_time)
    batch = buffer.get(buffer.end_episodes(state), receipt.ids)

    # XLA drops the update from this, since only the priorities are used.
    optimizer_state = TrainState.create(networks.params, agent.optimizer).optimizer
    agent_state = networks._replace(optimizer=optimizer_state)
    _, _, priorities = agent.learn(agent_state, key, batch.data, batch.valid, progress=0)
    return priorities.reshape(length, num_envs).T


@typed_jit("space")
def _explore(
    trainer: ApexTrainer,
    params: Params,
    key: jax.Array,
    obs: Observation,
    space: Actions,
    epsilons: jax.Array,
    step: int,
) -> tuple[jax.Array, jax.Array]:
    """Returns the next key, and an action for each environment."""
    next_key, explore_key = trainer._split_key(key, step, count=0)
    actions, _ = trainer._explore(params, explore_key, obs, None, space, epsilons)
    return next_key, actions


def _connect(orders: Orders) -> jaxreplay_client.Client:
    return jaxreplay_client.connect(orders.address, token=orders.token, timeout=_CLIENT_TIMEOUT)
