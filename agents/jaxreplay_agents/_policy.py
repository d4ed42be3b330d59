"""Trained policies and their file, whose format is described in docs/agents.md."""

import dataclasses
import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.typing import ArrayLike

from jaxreplay_agents._errors import InputError
from jaxreplay_agents._files import replace_atomically
from jaxreplay_agents._networks import QNetwork

POLICY_FILE = "policy.npz"
_FORMAT = "jaxreplay-policy"
_VERSION = 1
_NETWORK_FIELDS = {
    "num_actions": int,
    "hidden": tuple,
    "channels": tuple,
    "layer_norm": bool,
    "dueling": bool,
    "value_scale": float,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """The greedy policies of one run, one for each seed.

    Attributes:
        env_name: The environment that the run was evaluated in.
        obs_shape: The shape of one observation.
        network: The Flax module.
        params: Its parameters. Every array has a leading axis of seeds.
    """

    env_name: str
    obs_shape: tuple[int, ...]
    network: QNetwork
    params: Any = dataclasses.field(repr=False)

    @property
    def num_seeds(self) -> int:
        return len(jax.tree.leaves(self.params)[0])

    def act(self, obs: ArrayLike, *, seed: int = 0) -> jax.Array:
        """That seed's action for one observation, or its actions for a batch. Traceable."""
        obs = jnp.asarray(obs)
        if self.obs_shape not in (obs.shape, obs.shape[1:]):
            raise ValueError(
                f"obs has shape {obs.shape}, but this policy takes {self.obs_shape}, "
                f"alone or with one leading batch axis."
            )
        if not 0 <= seed < self.num_seeds:
            raise ValueError(f"seed is {seed}, but the seeds are 0 to {self.num_seeds - 1}.")
        params = jax.tree.map(lambda leaf: leaf[seed], self.params)
        values = jnp.asarray(self.network.apply(params, obs.reshape(-1, *self.obs_shape)))
        actions = jnp.argmax(values, axis=-1)
        return actions[0] if obs.shape == self.obs_shape else actions


def save_policy(folder: Path, policy: Policy) -> None:
    header = {
        "format": _FORMAT,
        "version": _VERSION,
        "agent": "dqn",
        "env": policy.env_name,
        "obs_shape": policy.obs_shape,
        "seeds": policy.num_seeds,
        "network": {name: getattr(policy.network, name) for name in _NETWORK_FIELDS},
    }
    arrays = traverse_util.flatten_dict(jax.device_get(policy.params), sep="/")
    with replace_atomically(folder / POLICY_FILE) as file:
        np.savez(file, header=np.array(json.dumps(header)), **arrays)


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """The policy that the command line wrote, from the run's folder or from the file itself."""
    file = Path(path) / POLICY_FILE if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise InputError(f"{file} does not exist. Pass the folder that a run was written to.")
    header, arrays = _read(file)
    if header.get("version") != _VERSION or header.get("agent") != "dqn":
        raise InputError(
            f"{file} holds agent {header.get('agent')!r} in format {header.get('version')!r}, but "
            f"this release reads 'dqn' in format {_VERSION}. Upgrade jaxreplay."
        )
    try:
        return _to_policy(header, arrays)
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file} is damaged: its arrays do not match its header.") from error


def is_policy_file(file: Path) -> bool:
    """Whether jaxreplay wrote this file, in any version of the format."""
    try:
        _read(file)
    except (InputError, OSError):
        return False
    return True


def _read(file: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    unreadable = InputError(f"{file} is not a jaxreplay policy, or it is damaged.")
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as npz:
            arrays = dict(npz)
        header = json.loads(str(arrays.pop("header")))
    except (EOFError, KeyError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise unreadable from error
    if not isinstance(header, dict) or header.get("format") != _FORMAT:
        raise unreadable
    return header, arrays


def _to_policy(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Policy:
    fields, obs_shape, seeds = header["network"], tuple(header["obs_shape"]), header["seeds"]
    network = QNetwork(**{name: kind(fields[name]) for name, kind in _NETWORK_FIELDS.items()})
    obs = jax.ShapeDtypeStruct((1, *obs_shape), jnp.float32)
    specs = traverse_util.flatten_dict(
        jax.eval_shape(network.init, jax.random.key(0), obs), sep="/"
    )
    wanted = {name: (seeds, *spec.shape) for name, spec in specs.items()}
    if seeds < 1 or {name: np.shape(array) for name, array in arrays.items()} != wanted:
        raise ValueError(f"Expected the shapes {wanted}.")
    params = {name: jnp.asarray(array, jnp.float32) for name, array in arrays.items()}
    return Policy(
        str(header["env"]), obs_shape, network, traverse_util.unflatten_dict(params, sep="/")
    )
