"""Trained policies and their file, whose format is described in docs/agents.md."""

import dataclasses
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.typing import ArrayLike

from jaxreplay._common.jit import typed_jit
from jaxreplay_agents._base.actions import Bounds
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._base.files import MISFITS, as_damaged, read_archive, write_archive
from jaxreplay_agents._base.observations import Shape, count_rows, for_shapes, shape_of
from jaxreplay_agents._envs.catalog import name_of
from jaxreplay_agents._learners.agent import Agent, Recurrent, choose, initial_memory
from jaxreplay_agents._learners.networks import NetworkSpec
from jaxreplay_agents._learners.registry import AGENTS, agent_name
from jaxreplay_agents._training.driver import Trainer
from jaxreplay_agents._training.hosted import GymnasiumTrainer
from jaxreplay_agents._training.offline import OfflineTrainer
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
    """

    env_name: str | None
    obs_shape: Any
    network: nn.Module
    params: Any = dataclasses.field(repr=False)
    _: dataclasses.KW_ONLY
    agent_name: str = "dqn"
    offline: bool = False
    limits: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    gymnasium: bool = False
    first_seed: int = 0

    @classmethod
    def from_run(
        cls, trainer: Trainer, run: Run, *, env_name: str | None = None, limits: Any = None
    ) -> "Policy":
        """Returns the policy that a run of any trainer has reached, to play or to save.

        Args:
            run: One run, or the runs of a `vmap`, which become the seeds.
            env_name: Where `jaxreplay evaluate` plays it. By default that of `make_env`, if any.
            limits: A robot's `(low, high)`, for `command`.
        """
        agent: Any = trainer.agent
        axes = np.ndim(run.iteration)
        # Copies, since the run may be donated.
        params = jax.tree.map(lambda x: np.array(x).reshape(-1, *x.shape[axes:]), run.params)
        if env_name is None and isinstance(trainer, OnlineTrainer):
            env_name = name_of(trainer.env)
        return cls(
            env_name,
            _obs_shape(trainer, run),
            agent.network,
            jax.device_put(params),
            agent_name=agent_name(agent),
            offline=isinstance(trainer, OfflineTrainer),
            limits=None if limits is None else dataclasses.astuple(Bounds.of(*limits)),
            gymnasium=isinstance(trainer, GymnasiumTrainer),
        )

    @property
    def num_seeds(self) -> int:
        return len(jax.tree.leaves(self.params)[0])

    @property
    def seeds(self) -> range:
        return range(self.first_seed, self.first_seed + self.num_seeds)

    def act(self, obs: Any, *, seed: int | None = None) -> jax.Array:
        """That seed's action for one observation, or for a batch. By default the first's.

        It can be traced.
        """
        if isinstance(agent_of(self), Recurrent):
            raise ValueError("this policy has a memory. Call: action, memory = step(obs, memory).")
        return self.step(obs, seed=seed)[0]

    def step(
        self, obs: Any, memory: Any = None, *, seed: int | None = None
    ) -> tuple[jax.Array, Any]:
        """`act`, and the memory for the next step. Pass None at the start of an episode.

        Only a recurrent policy has a memory. For the others, it stays None.
        """
        obs = jax.tree.map(jnp.asarray, obs, is_leaf=lambda part: not isinstance(part, dict))
        if self.obs_shape not in (shape_of(obs), shape_of(obs, skip=1)):
            raise ValueError(
                f"obs has shape {shape_of(obs)}, but this policy takes {self.obs_shape}, "
                f"alone or with one leading batch axis."
            )
        seed = self.first_seed if seed is None else seed
        if seed not in self.seeds:
            raise ValueError(
                f"seed is {seed}, but the seeds are {self.seeds[0]} to {self.seeds[-1]}."
            )
        is_single = shape_of(obs) == self.obs_shape
        return _act(agent_of(self), self.params, seed - self.first_seed, obs, memory, is_single)

    def command(self, obs: ArrayLike, *, seed: int | None = None) -> jax.Array:
        """`act` in the robot's own units, and within its `limits`. Traceable."""
        if self.limits is None:
            raise ValueError(
                "this policy does not record a robot's limits. If it is from robot.pretrain, give "
                "it those of its log: dataclasses.replace(policy, limits=(low, high))."
            )
        return Bounds.of(*self.limits).from_unit(self.act(obs, seed=seed))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes that file, or `policy.npz` if `path` is a folder, for `load_policy`.

        Raises:
            ValueError: If the file could not be loaded again. Nothing is written then.
        """
        header = {
            "format": POLICY_FORMAT,
            "version": _VERSION,
            "agent": self.agent_name,
            "offline": self.offline,
            "env": self.env_name,
            "obs_shape": self.obs_shape,
            "gymnasium": self.gymnasium,
            "seeds": self.num_seeds,
            "first_seed": self.first_seed,
            "network": {name: getattr(self.network, name) for name in network_spec(self).fields},
        }
        if self.limits is not None:
            header["limits"] = dataclasses.asdict(Bounds.of(*self.limits))
        arrays = traverse_util.flatten_dict(jax.device_get(self.params), sep="/")
        # Sizes often come as NumPy's integers, as those of Gymnasium's spaces do.
        header = json.loads(json.dumps(header, default=lambda value: np.asarray(value).tolist()))
        try:
            _to_policy(header, arrays)
        except MISFITS as error:
            raise ValueError(
                f"this policy would not load again: {error} Policy.from_run(trainer, run) makes "
                "one that does."
            ) from error
        write_archive(_file_at(path), header, arrays)


def _obs_shape(trainer: Trainer, run: Run) -> Shape:
    axes = np.ndim(run.iteration)
    if isinstance(trainer, GymnasiumTrainer):
        return shape_of(run.episodes.example)
    if isinstance(trainer, OnlineTrainer):
        return shape_of(run.episodes.obs, skip=axes + 1)

    def draw(states: Any) -> Any:
        state = jax.tree.map(lambda leaf: leaf[(0,) * axes], states)
        return trainer.buffer.sample(state, jax.random.key(0), 1).data.obs

    has_time_axis = isinstance(trainer.agent, Recurrent)
    return shape_of(jax.eval_shape(draw, run.buffer_state), skip=2 if has_time_axis else 1)


def agent_of(policy: Policy) -> Agent:
    return AGENTS[policy.agent_name].from_network(policy.network)


def network_spec(policy: Policy) -> NetworkSpec:
    specs = {spec.module: spec for agent in AGENTS.values() for spec in agent.networks}
    if type(policy.network) not in specs:
        raise ValueError(
            f"a policy file cannot describe a {type(policy.network).__name__}, only the package's "
            "own networks. Save its parameters as a checkpoint's extras."
        )
    return specs[type(policy.network)]


@typed_jit("single")
def _act(agent: Agent, params: Any, seed: int, obs: Any, memory: Any, single: bool) -> Any:
    if single:
        obs, memory = jax.tree.map(lambda row: row[None], (obs, memory))
    memory = initial_memory(agent, count_rows(obs)) if memory is None else memory
    chosen = choose(agent, jax.tree.map(lambda leaf: leaf[seed], params), obs, memory)
    return jax.tree.map(lambda rows: rows[0], chosen) if single else chosen


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """A saved policy, from its run's folder or from the file itself."""
    file = _file_at(path)
    if not file.is_file():
        raise InputError(f"{file} does not exist. Pass the folder that a run was written to.")
    header, arrays = read_archive(file, POLICY_FORMAT)
    if header.get("version") not in (1, 2, 3, _VERSION) or header.get("agent") not in list(AGENTS):
        raise InputError(
            f"{file} holds agent {header.get('agent')!r} in format {header.get('version')!r}, but "
            f"this release reads {', '.join(AGENTS)} up to format {_VERSION}. Upgrade jaxreplay."
        )
    with as_damaged(file):
        return _to_policy(header, arrays)


def _file_at(path: str | os.PathLike[str]) -> Path:
    return Path(path) / POLICY_FILE if Path(path).is_dir() else Path(path)


def _to_policy(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Policy:
    obs_shape: Shape = for_shapes(tuple, header["obs_shape"])
    if header["agent"] not in AGENTS:
        raise ValueError(f"its agent is {header['agent']!r}, and none of {', '.join(AGENTS)}.")
    spec, seeds = AGENTS[header["agent"]], header["seeds"]
    network = _to_network(spec.networks, header["network"])
    obs = for_shapes(lambda shape: jax.ShapeDtypeStruct((1, *shape), jnp.float32), obs_shape)
    state = jax.eval_shape(spec.from_network(network).init, jax.random.key(0), obs)
    specs = traverse_util.flatten_dict(state.params, sep="/")
    wanted = {name: (seeds, *spec.shape) for name, spec in specs.items()}
    shapes = {name: np.shape(array) for name, array in arrays.items()}
    if seeds < 1:
        raise ValueError("it has no seed.")
    for name in sorted(wanted | shapes):
        if wanted.get(name) != shapes.get(name):
            raise ValueError(
                f"its {name} has shape {shapes.get(name)}, but for {spec.name} and with a leading "
                f"axis of seeds it needs {wanted.get(name)}."
            )
    params = {name: jnp.asarray(array, jnp.float32) for name, array in arrays.items()}
    return Policy(
        None if header["env"] is None else str(header["env"]),
        obs_shape,
        network,
        traverse_util.unflatten_dict(params, sep="/"),
        agent_name=header["agent"],
        offline=bool(header.get("offline")),
        limits=dataclasses.astuple(Bounds.of(**header["limits"])) if "limits" in header else None,
        gymnasium=bool(header.get("gymnasium")),
        first_seed=int(header.get("first_seed", 0)),
    )


def _to_network(specs: Iterable[NetworkSpec], stored: dict[str, Any]) -> nn.Module:
    suited = [each for each in specs if set(each.fields) <= {*each.earlier, *stored}]
    if not suited:
        raise ValueError("its network is not of the kind that its agent_name has.")
    spec = suited[0]
    tuples = {name: tuple(each) for name, each in stored.items() if isinstance(each, list | dict)}
    arguments = {**spec.earlier, **stored, **tuples}
    return spec.module(**{name: arguments[name] for name in spec.fields})
