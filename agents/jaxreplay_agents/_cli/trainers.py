"""From a recipe to the online trainer and its buffers."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

import jaxreplay as jxr
from jaxreplay.datasets import Episodes
from jaxreplay_agents._base.errors import InputError, as_input_error
from jaxreplay_agents._learners.agent import Recipe, Recurrent
from jaxreplay_agents._learners.networks import fields_of
from jaxreplay_agents._learners.updates import GAMMA
from jaxreplay_agents._training.interaction import Interaction
from jaxreplay_agents._training.offline import observations_for_init
from jaxreplay_agents._training.run import Run

STORAGES = ("device", "host", "disk")
_MOST_CPU_DEVICES = 16


def mesh_of(count: int) -> Mesh | None:
    if count == 1:
        return None
    # A CPU can act as several, if JAX has not started yet. A flag of the user's own comes last.
    cpus = f"--xla_force_host_platform_device_count={min(count, _MOST_CPU_DEVICES)}"
    own_flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"{cpus} {own_flags}"
    devices = jax.local_devices()
    os.environ["XLA_FLAGS"] = own_flags
    if count > len(devices):
        raise InputError(
            f"--devices is {count}, but JAX finds {len(devices)} ({devices[0].platform})."
        )
    return Mesh(devices[:count], ("data",))


def loop_settings(recipe: Recipe) -> dict[str, Any]:
    """The arguments that both online trainers take by name."""
    return {name: getattr(recipe, name) for name in fields_of(Interaction) if name != "buffer"}


def buffer_for(
    recipe: Recipe, *, mesh: Mesh | None, history: int | None, log: Episodes | None
) -> Any:
    """Returns the buffer for new steps, or with a log a `Mixed` of that and one for the log."""
    with as_input_error():
        live = _live_buffer(recipe, mesh, history=history)
    return live if log is None else jxr.Mixed([live, _logged_buffer(log, live)])


def _live_buffer(recipe: Recipe, mesh: Mesh | None, *, history: int | None) -> Any:
    """With a `history`, it stores each observation once, even for one-step targets."""
    shards = 1 if mesh is None else mesh.size
    for count, name in [(recipe.num_envs, "environments"), (recipe.batch_size, "rows of a batch")]:
        if count % shards:
            raise InputError(f"--devices is {shards}, but must divide the {count} {name}.")
    capacity, num_envs = -(-recipe.capacity // shards), recipe.num_envs // shards
    sampler = jxr.Prioritized(recipe.alpha) if recipe.replay == "prioritized" else jxr.Uniform()
    gamma: Any = getattr(recipe.agent, "gamma", GAMMA)
    buffer: Any = jxr.Buffer(capacity, sampler=sampler)
    view: jxr.NStep | jxr.Sequences | None = None
    if isinstance(recipe.agent, Recurrent):
        view = jxr.Sequences(recipe.length, recipe.period, recipe.burn_in)
        window = recipe.burn_in + recipe.length + 1
    elif history or recipe.n_step > 1:
        view = jxr.NStep(recipe.n_step, gamma, history or 1)
        window = recipe.n_step + (history or 1)
    if view is not None:
        capacity = max(capacity, num_envs * window)
        buffer = jxr.TrajectoryBuffer(capacity, num_envs=num_envs, view=view, sampler=sampler)
    return buffer if mesh is None else jxr.Sharded(buffer, mesh, "data")


def storage_of(kind: str, path: Path, *, with_log: bool) -> Any:
    """Returns the `storage` for a `jxr.Stateful`. On disk it is working space, at `path`."""
    if kind != "disk":
        return jxr.HostStorage() if kind == "host" else None
    if with_log:
        return jxr.DiskStorage(path / "live"), jxr.DiskStorage(path / "log")
    return jxr.DiskStorage(path)


def typed_like(log: Episodes, obs_like: Any) -> Episodes:
    """Returns the log with its observations in the environment's dtypes, which can hold them."""

    def typed(obs: Any) -> Any:
        return jax.tree.map(lambda rows, like: np.asarray(rows, like.dtype), obs, obs_like)

    steps = log.steps._replace(obs=typed(log.steps.obs), next_obs=typed(log.steps.next_obs))
    return dataclasses.replace(log, steps=steps)


def _logged_buffer(log: Episodes, live: Any) -> Any:
    """Returns a uniform buffer with room for the log, whose draws have the form of `live`'s."""
    if isinstance(live, jxr.TrajectoryBuffer) and isinstance(live.view, jxr.NStep):
        return jxr.TrajectoryBuffer(log.transitions + len(log) + live.view.n, view=live.view)
    return jxr.uniform(log.transitions)


def untrained_run(trainer: Interaction, log: Episodes, key: jax.Array) -> Run:
    """Returns a run with no buffer, whose agent standardizes as the log asks.

    Only a sample of the log goes to the device, where all of it may not fit.
    """
    key, agent_key, sample_key = jax.random.split(key, 3)
    first = jax.tree.map(lambda rows: rows[0], log.steps.obs)
    count = observations_for_init(first, trainer.batch_size)
    chosen = np.asarray(jax.random.randint(sample_key, (count,), 0, log.transitions))
    obs = jax.tree.map(lambda rows: rows[chosen], log.steps.obs)
    return Run(jax.jit(trainer.agent.init)(agent_key, obs), None, None, key, jnp.int32(0))
