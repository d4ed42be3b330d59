"""From an agent's recipe and the flags to the online trainer and its buffer."""

import contextlib
from typing import Any

import jax
from jax.sharding import Mesh

import jaxreplay as jxr
from jaxreplay_agents._base.errors import InputError
from jaxreplay_agents._envs.interface import Environment
from jaxreplay_agents._learners.agent import Recipe
from jaxreplay_agents._training.online import OnlineTrainer

SAMPLERS = {"uniform": jxr.Uniform(), "prioritized": jxr.Prioritized()}
LONGEST_N_STEP = 1000
_MOST_CPU_DEVICES = 16


def mesh_of(count: int) -> Mesh | None:
    if count == 1:
        return None
    with contextlib.suppress(RuntimeError):  # A CPU can act as several, if JAX has not started yet.
        jax.config.update("jax_num_cpu_devices", min(count, _MOST_CPU_DEVICES))
    if count > len(devices := jax.local_devices()):
        raise InputError(
            f"--devices is {count}, but JAX finds {len(devices)} ({devices[0].platform})."
        )
    return Mesh(devices[:count], ("data",))


def online_trainer(
    recipe: Recipe, env: Environment, steps: int, replay: str, n_step: int, mesh: Mesh | None
) -> OnlineTrainer:
    shards = 1 if mesh is None else mesh.size
    if recipe.num_envs % shards:
        raise InputError(
            f"--devices is {shards}, but must divide the {recipe.num_envs} environments."
        )
    capacity, num_envs = -(-min(steps, recipe.capacity) // shards), recipe.num_envs // shards
    sampler = SAMPLERS[replay]
    buffer: Any = jxr.Buffer(capacity, sampler=sampler)
    if n_step > 1:
        capacity, view = max(capacity, num_envs * (n_step + 1)), jxr.NStep(n_step)
        buffer = jxr.TrajectoryBuffer(capacity, num_envs=num_envs, view=view, sampler=sampler)
    return OnlineTrainer(
        recipe.agent,
        buffer if mesh is None else jxr.Sharded(buffer, mesh, "data"),
        env,
        steps=steps,
        num_envs=recipe.num_envs,
        batch_size=recipe.batch_size,
        warmup_steps=min(recipe.warmup_steps, steps // 10),
        exploration_share=recipe.exploration_share,
    )
