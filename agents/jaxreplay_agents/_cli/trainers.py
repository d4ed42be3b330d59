"""From a recipe to the online trainer and its buffers."""

import os

import jax
from jax.sharding import Mesh

import jaxreplay as jxr
from jaxreplay._common.integers import ceil_div
from jaxreplay.datasets import Episodes
from jaxreplay_agents._base.aliases import PlainBuffer, ReplayBuffer
from jaxreplay_agents._base.errors import InputError, as_input_error
from jaxreplay_agents._cli.settings import Settings
from jaxreplay_agents._cli.train_env import TrainEnv
from jaxreplay_agents._envs.catalog import make_env
from jaxreplay_agents._learners.agent import Recurrent
from jaxreplay_agents._learners.networks import fields_of
from jaxreplay_agents._learners.recipe import Recipe
from jaxreplay_agents._learners.transitions import DEFAULT_GAMMA
from jaxreplay_agents._training.apex import ApexTrainer
from jaxreplay_agents._training.buffers import view_of
from jaxreplay_agents._training.gymnasium_loop import GymnasiumTrainer
from jaxreplay_agents._training.online import OnlineTrainer
from jaxreplay_agents._training.online_base import OnlineTrainerBase

STORAGES = ("device", "host", "disk")
_MOST_CPU_DEVICES = 16


def make_mesh(count: int) -> Mesh | None:
    """Returns a mesh of so many devices, or None for one device."""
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


def make_trainer(
    recipe: Recipe, env: TrainEnv, mesh: Mesh | None, log: Episodes | None
) -> OnlineTrainer | GymnasiumTrainer:
    """Returns the loop for this kind of environment, with the recipe's settings."""
    buffer = make_buffer(recipe, env, mesh, log)
    arguments = _trainer_arguments(recipe)
    if env.in_gymnasium:
        return GymnasiumTrainer(buffer=buffer, **arguments)
    return OnlineTrainer(buffer=buffer, env=make_env(env.evaluator.name), **arguments)


def make_apex_trainer(recipe: Recipe, env: TrainEnv) -> ApexTrainer:
    buffer = make_buffer(recipe, env, mesh=None, log=None)
    return ApexTrainer(buffer=buffer, **_trainer_arguments(recipe))


def _trainer_arguments(recipe: Recipe) -> Settings:
    names = [name for name in fields_of(OnlineTrainerBase) if name != "buffer"]
    return {name: getattr(recipe, name) for name in names}


def make_buffer(
    recipe: Recipe, env: TrainEnv, mesh: Mesh | None, log: Episodes | None
) -> ReplayBuffer:
    """Returns the buffer for new steps, or with a log a `Mixed` of that and one for the log."""
    num_shards = 1 if mesh is None else mesh.size
    for count, name in [(recipe.num_envs, "environments"), (recipe.batch_size, "rows of a batch")]:
        if count % num_shards:
            raise InputError(f"--devices is {num_shards}, but must divide the {count} {name}.")
    with as_input_error():
        buffer = _buffer_on_each_device(recipe, env, num_shards)
        online = buffer if mesh is None else jxr.Sharded(buffer, mesh, "data")
    if log is None:
        return online
    return jxr.Mixed([online, _log_buffer(log, online)])


def _buffer_on_each_device(recipe: Recipe, env: TrainEnv, num_shards: int) -> PlainBuffer:
    """Returns one device's share of the buffer for new steps.

    In Gymnasium it stores each observation once, even for one-step targets.
    """
    capacity = ceil_div(recipe.capacity, num_shards)
    num_envs = recipe.num_envs // num_shards
    sampler = jxr.Prioritized(recipe.alpha) if recipe.replay == "prioritized" else jxr.Uniform()

    view: jxr.NStep | jxr.Sequences
    if isinstance(recipe.agent, Recurrent):
        view = jxr.Sequences(recipe.length, recipe.period, recipe.burn_in)
        window = recipe.burn_in + recipe.length + 1
    elif env.in_gymnasium or recipe.n_step > 1:
        history = env.frames if env.is_atari else 1
        gamma = getattr(recipe.agent, "gamma", DEFAULT_GAMMA)
        view = jxr.NStep(recipe.n_step, gamma, history)
        window = recipe.n_step + history
    else:
        return jxr.Buffer(capacity, sampler=sampler)
    capacity = max(capacity, num_envs * window)
    return jxr.TrajectoryBuffer(capacity, num_envs=num_envs, view=view, sampler=sampler)


def _log_buffer(log: Episodes, online: ReplayBuffer) -> PlainBuffer:
    """Returns a uniform buffer with room for the log, whose draws have the form of `online`'s."""
    view = view_of(online)
    if isinstance(view, jxr.NStep):
        return jxr.TrajectoryBuffer(log.transitions + len(log) + view.n, view=view)
    return jxr.uniform(log.transitions)
