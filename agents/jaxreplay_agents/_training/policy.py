"""Trained policies and their file, whose format is described in docs/formats.md."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.typing import ArrayLike

from jaxreplay._common.disk import PathLike
from jaxreplay._common.jit import typed_jit
from jaxreplay_agents._base.actions import Bounds
from jaxreplay_agents._base.aliases import (
    JsonObject,
    Limits,
    Memory,
    Numbers,
    Observation,
    Params,
    ReplayState,
)
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.files import MISMATCH_ERRORS, as_damaged, read_archive, write_archive
from jaxreplay_agents._base.observations import Shape, map_shapes, shape_of
from jaxreplay_agents._base.trees import count_rows, tree_index
from jaxreplay_agents._envs.catalog import name_of
from jaxreplay_agents._learners.agent import (
    Agent,
    Player,
    Recurrent,
    choose_actions,
    initial_memory,
    network_of,
)
from jaxreplay_agents._learners.bc import BC, horizon_of
from jaxreplay_agents._learners.chunk_player import player_of
from jaxreplay_agents._learners.networks import NetworkSpec
from jaxreplay_agents._learners.registry import AGENTS, agent_name
from jaxreplay_agents._training.driver import Trainer
from jaxreplay_agents._training.gymnasium_loop import GymnasiumTrainer
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents._training.old_policies import migrated_arguments, migrated_header
from jaxreplay_agents._training.online import OnlineTrainer
from jaxreplay_agents._training.run import Run

POLICY_FILE = "policy.npz"
POLICY_FORMAT = "jaxreplay-policy"
_VERSION = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """The greedy policies of one run, one for each seed.

    Attributes:
        env_name: The environment that the run was evaluated in, if any.
        obs_shape: The shape of one observation, or a dict of its fields' shapes.
        network: The Flax module.
        params: Its parameters. Every array has a leading axis of seeds.
        agent_name: What trained it, by its name in `--agent`.
        offline: Whether it learned from a log.
        limits: The `(low, high)` of a robot's commands, for which the actions -1 and 1 stand.
        gymnasium: Whether it trained online in Gymnasium, rather than in an environment of JAX.
        first_seed: The seed of the first policy. The others count up from it.
        horizon: How many actions it predicts from one observation, as in `BC`.
    """

    env_name: str | None
    obs_shape: Shape
    network: nn.Module
    params: Params = dataclasses.field(repr=False)
    _: dataclasses.KW_ONLY
    agent_name: str = "dqn"
    offline: bool = False
    limits: Limits | None = None
    gymnasium: bool = False
    first_seed: int = 0
    horizon: int = 1

    @classmethod
    def from_run(
        cls,
        trainer: Trainer,
        run: Run,
        *,
        env_name: str | None = None,
        limits: tuple[Numbers, Numbers] | None = None,
    ) -> "Policy":
        """Returns the policy that a run of any trainer has reached, to play or to save.

        Args:
            run: One run, or the runs of a `vmap`, which become the seeds.
            env_name: Where `jaxreplay evaluate` plays it. By default that of `make_env`, if any.
            limits: A robot's `(low, high)`, for `command`.
        """
        seed_axes = np.ndim(run.iteration)

        def with_one_seed_axis(array: jax.Array) -> np.ndarray:
            copy = np.array(array)  # The run may be donated.
            return copy.reshape(-1, *array.shape[seed_axes:])

        params = jax.tree.map(with_one_seed_axis, run.params)
        if env_name is None and isinstance(trainer, OnlineTrainer):
            env_name = name_of(trainer.env)
        return cls(
            env_name,
            _obs_shape(trainer, run),
            network_of(trainer.agent),
            jax.device_put(params),
            agent_name=agent_name(trainer.agent),
            offline=isinstance(trainer, OfflineTrainer),
            limits=None if limits is None else dataclasses.astuple(Bounds.of(*limits)),
            gymnasium=isinstance(trainer, GymnasiumTrainer),
            horizon=horizon_of(trainer.agent),
        )

    @property
    def num_seeds(self) -> int:
        return count_rows(self.params)

    @property
    def seeds(self) -> range:
        return range(self.first_seed, self.first_seed + self.num_seeds)

    def act(self, obs: Observation, *, seed: int | None = None) -> jax.Array:
        """Returns a seed's action for one observation, or for a batch.

        By default it is the first seed's. With a `horizon`, it is the first action of `chunk`. It
        can be traced.
        """
        if isinstance(agent_of(self), Recurrent):
            raise ValueError("this policy has a memory. Call: action, memory = step(obs, memory).")
        action, _ = self.step(obs, seed=seed)
        return action

    def step(
        self, obs: Observation, memory: Memory = None, *, seed: int | None = None
    ) -> tuple[jax.Array, jax.Array | None]:
        """Returns the action at this point of an episode, and the memory for the next step.

        Pass None as the memory at the start of an episode. A recurrent policy has a memory. So has
        one with a `horizon`, which plays each chunk to its end before it reads `obs` again. For the
        others, this is `act`, and the memory stays None.
        """
        obs, is_single = self._checked_obs(obs)
        player = player_of(agent_of(self))
        return _act(player, self.params, self._seed_index(seed), obs, memory, is_single)

    def chunk(self, obs: Observation, *, seed: int | None = None) -> jax.Array:
        """Returns the next actions of a `BC`: `[horizon, ...]`, or `[batch, horizon, ...]`.

        It can be traced.
        """
        agent = agent_of(self)
        if not isinstance(agent, BC):
            raise ValueError(f"only bc predicts chunks, and this policy is of {self.agent_name}.")
        obs, is_single = self._checked_obs(obs)
        return _chunk(agent, self.params, self._seed_index(seed), obs, is_single)

    def _checked_obs(self, obs: Observation) -> tuple[Observation, bool]:
        """Returns the observation as arrays, and whether it lacks a batch axis."""
        obs = jax.tree.map(jnp.asarray, obs, is_leaf=lambda part: not isinstance(part, dict))
        if self.obs_shape not in (shape_of(obs), shape_of(obs, skip=1)):
            raise ValueError(
                f"obs has shape {shape_of(obs)}, but this policy takes {self.obs_shape}, "
                f"alone or with one leading batch axis."
            )
        return obs, shape_of(obs) == self.obs_shape

    def _seed_index(self, seed: int | None) -> int:
        """Returns the place of a seed along the parameters' leading axis."""
        seed = self.first_seed if seed is None else seed
        if seed not in self.seeds:
            raise ValueError(
                f"seed is {seed}, but the seeds are {self.seeds[0]} to {self.seeds[-1]}."
            )
        return seed - self.first_seed

    def command(self, obs: ArrayLike, *, seed: int | None = None) -> jax.Array:
        """Returns the action in the robot's own units, and within its `limits`.

        It can be traced.
        """
        if self.limits is None:
            raise ValueError(
                "this policy does not record a robot's limits. If it is from robot.pretrain, give "
                "it those of its log: dataclasses.replace(policy, limits=(low, high))."
            )
        return Bounds.of(*self.limits).from_unit(self.act(obs, seed=seed))

    def save(self, path: PathLike) -> None:
        """Writes that file, or `policy.npz` if `path` is a folder, for `load_policy`.

        Raises:
            ValueError: If the file could not be loaded again. Nothing is written then.
        """
        header = _header_of(self)
        arrays = traverse_util.flatten_dict(jax.device_get(self.params), sep="/")
        try:
            _to_policy(header, arrays)
        except MISMATCH_ERRORS as error:
            raise ValueError(
                f"this policy would not load again: {error} Policy.from_run(trainer, run) makes "
                "one that does."
            ) from error
        write_archive(_file_at(path), header, arrays)


def _obs_shape(trainer: Trainer, run: Run) -> Shape:
    """Returns the shape of one observation of a run, or of the runs of a `vmap`."""
    seed_axes = np.ndim(run.iteration)
    if isinstance(trainer, GymnasiumTrainer):
        return shape_of(run.episodes.example)
    if isinstance(trainer, OnlineTrainer):
        return shape_of(run.episodes.obs, skip=seed_axes + 1)

    def sample_obs(states: ReplayState) -> Observation:
        state = jax.tree.map(lambda leaf: leaf[(0,) * seed_axes], states)
        return trainer.buffer.sample(state, jax.random.key(0), 1).data.obs

    has_time_axis = isinstance(trainer.agent, Recurrent)
    return shape_of(jax.eval_shape(sample_obs, run.buffer_state), skip=2 if has_time_axis else 1)


def agent_of(policy: Policy) -> Agent:
    """Returns an agent that plays the policy's network."""
    return _agent(policy.agent_name, policy.network, policy.horizon)


def _agent(name: str, network: nn.Module, horizon: int) -> Agent:
    agent = AGENTS[name].from_network(network)
    if isinstance(agent, BC):
        return dataclasses.replace(agent, horizon=horizon)
    if horizon != 1:
        raise ValueError(f"its horizon is {horizon}, but {name} predicts one action.")
    return agent


def network_spec(policy: Policy) -> NetworkSpec:
    """Returns the description of the policy's class of network. Raises if no agent has it."""
    specs = {spec.module: spec for agent in AGENTS.values() for spec in agent.networks}
    if type(policy.network) not in specs:
        raise ValueError(
            f"a policy file cannot describe a {type(policy.network).__name__}, only the package's "
            "own networks. Save its parameters as a checkpoint's extras."
        )
    return specs[type(policy.network)]


@typed_jit("is_single")
def _act(
    agent: Player,
    params: Params,
    seed_index: int,
    obs: Observation,
    memory: Memory,
    is_single: bool,
) -> tuple[jax.Array, jax.Array | None]:
    """Returns one seed's greedy action and next memory, for a single observation or a batch."""
    if is_single:
        obs, memory = jax.tree.map(lambda row: row[None], (obs, memory))
    empty = initial_memory(agent, count_rows(obs))
    if memory is None:
        memory = empty
    elif empty is not None and memory.shape != empty.shape:
        raise ValueError(
            "memory must be None, or what step returned for observations with these leading axes."
        )
    chosen = choose_actions(agent, tree_index(params, seed_index), obs, memory)
    return tree_index(chosen, 0) if is_single else chosen


@typed_jit("is_single")
def _chunk(
    agent: BC, params: Params, seed_index: int, obs: Observation, is_single: bool
) -> jax.Array:
    """Returns one seed's chunk, for a single observation or a batch."""
    if is_single:
        obs = jax.tree.map(lambda row: row[None], obs)
    chunks = agent.chunk(tree_index(params, seed_index), obs)
    return chunks[0] if is_single else chunks


def load_policy(path: PathLike) -> Policy:
    """Returns a saved policy, from its run's folder or from the file itself."""
    file = _file_at(path)
    if not file.is_file():
        raise InputError(f"{file} does not exist. Pass the folder that a run was written to.")
    header, arrays = read_archive(file, POLICY_FORMAT)
    version = header.get("version")
    agent = header.get("agent")
    # The names are a list, since a damaged header's value may not be hashable.
    if version not in range(1, _VERSION + 1) or agent not in list(AGENTS):
        raise InputError(
            f"{file} holds agent {agent!r} in format {version!r}, but "
            f"this release reads {', '.join(AGENTS)} up to format {_VERSION}. Upgrade jaxreplay."
        )
    with as_damaged(file):
        return _to_policy(migrated_header(header), arrays)


def _file_at(path: PathLike) -> Path:
    return Path(path) / POLICY_FILE if Path(path).is_dir() else Path(path)


def _header_of(policy: Policy) -> JsonObject:
    """Returns the header of a policy's file, as it will be read again."""
    header = {
        "format": POLICY_FORMAT,
        "version": _VERSION,
        "agent": policy.agent_name,
        "offline": policy.offline,
        "env": policy.env_name,
        "obs_shape": policy.obs_shape,
        "gymnasium": policy.gymnasium,
        "seeds": policy.num_seeds,
        "first_seed": policy.first_seed,
        "network": {name: getattr(policy.network, name) for name in network_spec(policy).fields},
    }
    if policy.horizon != 1:
        header["horizon"] = policy.horizon
    if policy.limits is not None:
        header["limits"] = dataclasses.asdict(Bounds.of(*policy.limits))
    # Sizes often come as NumPy's integers, as those of Gymnasium's spaces do.
    return json.loads(json.dumps(header, default=lambda value: np.asarray(value).tolist()))


def _to_policy(header: JsonObject, arrays: dict[str, np.ndarray]) -> Policy:
    """Returns the policy of a file's contents. Raises if they do not fit together."""
    obs_shape: Shape = map_shapes(tuple, header["obs_shape"])
    if header["agent"] not in AGENTS:
        raise ValueError(f"its agent is {header['agent']!r}, and none of {', '.join(AGENTS)}.")
    network = _to_network(AGENTS[header["agent"]].networks, header["network"])
    agent = _agent(header["agent"], network, header.get("horizon", 1))
    _check_shapes(arrays, agent, header["agent"], obs_shape, header["seeds"])

    params = {name: jnp.asarray(array, jnp.float32) for name, array in arrays.items()}
    limits = None
    if "limits" in header:
        limits = dataclasses.astuple(Bounds.of(**header["limits"]))
    return Policy(
        None if header["env"] is None else str(header["env"]),
        obs_shape,
        network,
        traverse_util.unflatten_dict(params, sep="/"),
        agent_name=header["agent"],
        offline=bool(header["offline"]),
        limits=limits,
        gymnasium=bool(header["gymnasium"]),
        first_seed=int(header["first_seed"]),
        horizon=horizon_of(agent),
    )


def _check_shapes(
    arrays: dict[str, np.ndarray], agent: Agent, agent_name: str, obs_shape: Shape, seeds: int
) -> None:
    """Raises unless the arrays are the parameters of so many seeds of this agent."""
    obs = map_shapes(lambda shape: jax.ShapeDtypeStruct((1, *shape), jnp.float32), obs_shape)
    state = jax.eval_shape(agent.init, jax.random.key(0), obs)
    params = traverse_util.flatten_dict(state.params, sep="/")
    wanted = {name: (seeds, *param.shape) for name, param in params.items()}
    found = {name: np.shape(array) for name, array in arrays.items()}
    if seeds < 1:
        raise ValueError("it has no seed.")
    for name in sorted(wanted | found):
        if wanted.get(name) != found.get(name):
            raise ValueError(
                f"its {name} has shape {found.get(name)}, but for {agent_name} and with a leading "
                f"axis of seeds it needs {wanted.get(name)}."
            )


def _to_network(specs: Iterable[NetworkSpec], stored: JsonObject) -> nn.Module:
    """Returns a network of the first class for which a header has all arguments."""
    for spec in specs:
        arguments = migrated_arguments(spec.module, stored)
        if all(name in arguments for name in spec.fields):
            return spec.module(**{name: _hashable(arguments[name]) for name in spec.fields})
    raise ValueError("its network is not of the kind that its agent_name has.")


def _hashable(value: object) -> Any:
    """Returns a value from JSON in a form that a module can hold."""
    return tuple(value) if isinstance(value, list | dict) else value
