"""The untrained run of each seed of `jaxreplay train`."""

import argparse
import contextlib
from pathlib import Path
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as jxr
from jaxreplay.datasets import Episodes
from jaxreplay_agents._base.aliases import AgentState, Params
from jaxreplay_agents._base.errors import as_input_error
from jaxreplay_agents._base.trees import tree_index
from jaxreplay_agents._cli import init_policy
from jaxreplay_agents._cli.settings import Settings
from jaxreplay_agents._cli.train_env import TrainEnv
from jaxreplay_agents._envs import gym
from jaxreplay_agents._learners.agent import SupportsWarmStart
from jaxreplay_agents._training.actor_pool import ActorPool
from jaxreplay_agents._training.apex import ApexTrainer
from jaxreplay_agents._training.gymnasium_loop import GymnasiumTrainer, StorageChoice
from jaxreplay_agents._training.offline import OfflineTrainer, observations_for_init
from jaxreplay_agents._training.online import OnlineTrainer
from jaxreplay_agents._training.policy import Policy
from jaxreplay_agents._training.run import Run


class RunFactory:
    """Makes each seed's run, and closes the environments and the actors that it has given them.

    Args:
        log: The episodes of `--offline-data`, which fill the second buffer of a mix.
        policy: The policy of `--init`, unless a checkpoint will replace the parameters.
    """

    def __init__(
        self,
        args: argparse.Namespace,
        trainer: OnlineTrainer | GymnasiumTrainer,
        settings: Settings,
        env: TrainEnv,
        log: Episodes | None,
        policy: Policy | None,
    ) -> None:
        self._args = args
        self._trainer = trainer
        self._settings = settings
        self._env = env
        self._log = log
        self._policy = policy
        self._on_close = contextlib.ExitStack()

    def new_run(self, seed: int, folder: Path) -> Run:
        """Returns a seed's run before any training. A buffer on disk lies in `folder`."""
        key = jax.random.key(seed)
        storage_path = folder / f"storage-{seed}"
        if isinstance(self._trainer, ApexTrainer):
            run = self._with_actors(self._trainer, seed, storage_path)
        elif isinstance(self._trainer, GymnasiumTrainer):
            run = self._in_gymnasium(self._trainer, key, storage_path)
        else:
            run = self._in_jax(self._trainer, key)
        if not self._args.init:
            return run

        # Without a policy, a checkpoint will replace the parameters, and only needs this form.
        params = run.params
        if self._policy is not None:
            params = init_policy.params_for(self._policy, seed)
        return run._replace(agent_state=_warm_start(self._trainer.agent, run.agent_state, params))

    def close(self) -> None:
        self._on_close.close()

    def _in_jax(self, trainer: OnlineTrainer, key: jax.Array) -> Run:
        if self._log is None:
            return trainer.init(key)
        # An offline run gives the filled buffer, and an agent that standardizes as the log asks.
        log_buffer = cast(jxr.Mixed, trainer.buffer).buffers[1]
        offline = OfflineTrainer(trainer.agent, log_buffer, steps=1)
        start = offline.init(key, self._log.fill(log_buffer))
        return trainer.init(start.key, start)

    def _in_gymnasium(self, trainer: GymnasiumTrainer, key: jax.Array, storage_path: Path) -> Run:
        start = None
        if self._log is not None:
            start = _run_without_buffer(trainer, self._log, key)
            key = start.key
        envs = gym.open_vector(self._args.env, trainer.num_envs, frames=self._env.frames)
        self._on_close.callback(envs.close)
        storage = _storage(self._args.storage, storage_path, with_log=self._log is not None)
        with as_input_error():
            run = trainer.init(key, envs, start, storage=storage)
            if self._log is not None:
                self._log.fill(run.buffer_state, source=1)
        return run

    def _with_actors(self, trainer: ApexTrainer, seed: int, storage_path: Path) -> Run:
        args = self._args
        storage = _storage(args.storage, storage_path, with_log=False)
        with as_input_error():
            run = trainer.init_without_envs(jax.random.key(seed), self._env.evaluator, storage)
        actors = ActorPool(
            run.buffer_state,
            module="jaxreplay_agents._cli.actor_main",
            job={"env": args.env, "agent": args.agent, "settings": self._settings},
            num_actors=args.actors,
            num_envs=trainer.num_envs,
            seed=seed,
        )
        self._on_close.callback(actors.close)
        return run._replace(episodes=actors)


def _run_without_buffer(trainer: GymnasiumTrainer, log: Episodes, key: jax.Array) -> Run:
    """Returns an untrained run whose agent standardizes as the log asks.

    Only a sample of the log goes to the device, where all of it may not fit.
    """
    key, agent_key, sample_key = jax.random.split(key, 3)
    count = observations_for_init(tree_index(log.steps.obs, 0), trainer.batch_size)
    rows = np.asarray(jax.random.randint(sample_key, (count,), 0, log.transitions))
    agent_state = jax.jit(trainer.agent.init)(agent_key, tree_index(log.steps.obs, rows))
    return Run(agent_state, buffer_state=None, episodes=None, key=key, iteration=jnp.int32(0))


def _storage(kind: str, path: Path, *, with_log: bool) -> StorageChoice | tuple[StorageChoice, ...]:
    """Returns the `storage` for a `jxr.Stateful`. On disk it is working space, at `path`."""
    if kind == "host":
        return jxr.HostStorage()
    if kind != "disk":
        return None
    if with_log:
        return jxr.DiskStorage(path / "live"), jxr.DiskStorage(path / "log")
    return jxr.DiskStorage(path)


@jax.jit
def _warm_start(agent: SupportsWarmStart, untrained: AgentState, params: Params) -> AgentState:
    return agent.warm_start(untrained, params)
