"""Races rejax's double DQN on CartPole, with the same network, batch and updates a step."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import rejax
from race import Result, alternate, show

import jaxreplay as jxr
from jaxreplay_agents import DQN, OnlineTrainer, QNetwork, make_env

# rejax scans its buffer for every batch, so a small buffer is its best case.
ENVS = 16
BATCH = 64
CAPACITY = 1024
ITERATIONS = 300


def ours(key: jax.Array) -> Any:
    trainer = OnlineTrainer(
        DQN(QNetwork(2)),
        jxr.uniform(CAPACITY),
        make_env("CartPole-v1"),
        steps=ENVS * ITERATIONS,
        warmup_steps=BATCH,
        num_envs=ENVS,
        batch_size=BATCH,
    )
    run, _ = trainer.advance(trainer.init(key), ITERATIONS)
    return run.params


def theirs() -> Callable[[jax.Array], Any]:
    agent = rejax.DQN.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "relu"},
        num_envs=ENVS,
        batch_size=BATCH,
        buffer_size=CAPACITY,
        fill_buffer=BATCH,
        total_timesteps=ENVS * ITERATIONS,
        eval_freq=ENVS * ITERATIONS,
        skip_initial_evaluation=True,
    ).replace(eval_callback=lambda *_: ())
    return lambda key: agent.train(key)[0].q_ts.params


def results() -> Iterator[Result]:
    for seeds in (1, 16):
        trains = {"ours": ours, "peer": theirs()}
        jobs = {name: jax.jit(jax.vmap(fn) if seeds > 1 else fn) for name, fn in trains.items()}

        def keys(turn: int, seeds: int = seeds) -> jax.Array:
            return jax.random.split(jax.random.PRNGKey(turn), seeds).squeeze()

        our_cost, their_cost = (
            s / ITERATIONS * 1e6 for s in alternate(jobs, keys, rounds=9).values()
        )
        noun = "seed" if seeds == 1 else "seeds"
        name = f"DQN, {seeds} {noun}, an iteration"
        yield Result(name, "µs", our_cost, "rejax", their_cost, 1 / 1.2)


if __name__ == "__main__":
    show(results())
