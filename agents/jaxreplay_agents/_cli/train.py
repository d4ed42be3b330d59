"""`jaxreplay train`: in an environment of JAX if one has the name, and else in Gymnasium's."""

import argparse
import contextlib
import functools
from pathlib import Path
from typing import Any

import jax

from jaxreplay.datasets import Episodes
from jaxreplay_agents._base.errors import InputError, as_input_error
from jaxreplay_agents._cli import initial, logs, trainers
from jaxreplay_agents._cli.evaluate import env_of, require_fit
from jaxreplay_agents._cli.fit import Job, find_resumed, fit
from jaxreplay_agents._cli.old_runs import HOSTED, LOG
from jaxreplay_agents._cli.outputs import default_name
from jaxreplay_agents._cli.record import Record, fill_in, with_all_settings
from jaxreplay_agents._cli.settings import settings_of, with_settings
from jaxreplay_agents._cli.train_settings import chosen_settings
from jaxreplay_agents._envs import gym
from jaxreplay_agents._envs.catalog import is_in_jax, make_env
from jaxreplay_agents._envs.interface import blank_step
from jaxreplay_agents._learners.agent import Recurrent
from jaxreplay_agents._learners.registry import AGENTS, agents_for
from jaxreplay_agents._training import evaluators
from jaxreplay_agents._training.curve import Curve
from jaxreplay_agents._training.evaluators import Evaluator
from jaxreplay_agents._training.hosted import GymnasiumTrainer
from jaxreplay_agents._training.interaction import stored_example
from jaxreplay_agents._training.offline import OfflineTrainer
from jaxreplay_agents._training.online import OnlineTrainer
from jaxreplay_agents._training.policy import Policy, load_policy
from jaxreplay_agents._training.run import Run

DEFAULT_ENV = "CartPole-v1"
# These join the recorded settings, so that resuming does not need the file of `--init`.
_FROM_POLICY = ("low", "high", "limits")


def train(args: argparse.Namespace) -> int:
    folder_name = _name(args)
    resumed = find_resumed(args, folder_name)
    fill_in(args, resumed, "train")
    mesh = trainers.mesh_of(args.devices)  # Before a policy is loaded, since that starts JAX.
    has_checkpoint = resumed is not None and resumed.done is not None
    policy = load_policy(args.init) if args.init and not has_checkpoint else None
    args.env = args.env or _default_env(policy)
    args.agent = args.agent or (policy and initial.default_agent(policy))
    hosted = _is_hosted(args, resumed, policy)
    _check_flags(args, hosted)
    evaluator = evaluators.for_training(args.env, hosted, _frames(args.agent))
    if policy is not None:
        require_fit(policy, evaluator)
        initial.tell_of_narrower_bounds(policy, evaluator.actions)
    args.agent = _agent_for(evaluator, args.agent)

    recipes = AGENTS[args.agent].recipes
    command: Any = "train --offline-data" if args.offline_data else "train"
    make_recipe = recipes.get(command, recipes["train"])
    resumed = with_all_settings(resumed, make_recipe, evaluator.obs_shape, evaluator.actions)
    atari = hosted and gym.is_atari(args.env)
    recipe = make_recipe(evaluator.obs_shape, evaluator.actions)
    chosen = chosen_settings(args, recipe, evaluator, resumed, policy, atari)
    recipe = with_settings(recipe, chosen)
    settings = settings_of(recipe, online=True)
    settings |= {name: chosen[name] for name in _FROM_POLICY if name in chosen}

    facts = {"command": "train", "agent": args.agent, "gymnasium": hosted, "init": args.init}
    facts |= {"replay": recipe.replay, "n_step": settings["n_step"]}
    flags = {"--agent": args.agent, "--devices": args.devices, "--init": args.init}
    flags |= {HOSTED: hosted, LOG: None}
    log = None
    if args.offline_data:
        if isinstance(recipe.agent, Recurrent) or atari:
            raise InputError("--offline-data cannot be used with r2d2 or with Atari.")
        begun_with = resumed.flags.get(LOG) if resumed else None
        log = logs.read(args.offline_data, args, evaluator, args.agent, begun_with).log
        flags[LOG], facts["log"] = logs.checksum(log), logs.facts(args.offline_data, log)
        log = trainers.typed_like(log, evaluator.obs)

    history = (_frames(args.agent) if atari else 1) if hosted else None
    make_buffer = functools.partial(trainers.buffer_for, mesh=mesh, history=history, log=log)
    arguments = trainers.loop_settings(recipe) | {"buffer": make_buffer(recipe)}
    trainer: Any = (
        GymnasiumTrainer(**arguments)
        if hosted
        else OnlineTrainer(env=make_env(args.env), **arguments)
    )
    smaller_buffer = None
    if resumed is not None and resumed.settings["capacity"] < recipe.capacity:
        smaller_buffer = make_buffer(recipe._replace(capacity=resumed.settings["capacity"]))

    def init(seed: int, folder: Path) -> Run:
        if hosted:
            run = _init_on_host(args, trainer, log, seed, folder, opened)
        else:
            run = _init_in_jax(trainer, log, seed)
        if not args.init:
            return run
        # A checkpoint will replace the parameters, and only needs a state of this form.
        params = run.params if policy is None else initial.params_for(policy, seed)
        return run._replace(agent_state=_warm_start(trainer.agent, run.agent_state, params))

    kind = recipe.title if recipe.n_step == 1 else f"{recipe.n_step}-step {recipe.title}"
    example: Any = stored_example(trainer, blank_step(evaluator.obs, evaluator.actions))
    job = Job(
        title=f"{kind} on {args.env}{' in Gymnasium' * hosted}, {recipe.replay} replay",
        name=folder_name,
        trainer=trainer,
        init=init,
        curve=Curve(recipe.curve_points, evaluator, recipe.curve_episodes),
        obs=evaluator.obs,
        example=example if log is None else (example, example),
        settings=settings,
        flags=flags,
        facts=facts,
        resumed=resumed,
        smaller_buffer=smaller_buffer,
        limits=settings.get("limits"),
        measures_start=policy is not None,
    )
    with contextlib.ExitStack() as opened:
        return fit(args, job)


def _name(args: argparse.Namespace) -> str:
    if args.init and not args.env:
        return default_name(f"{Path(args.init).stem}-online", args.seed)
    return default_name(args.env or DEFAULT_ENV, args.seed)


def _default_env(policy: Policy | None) -> str:
    return DEFAULT_ENV if policy is None else env_of(policy)


def _is_hosted(args: argparse.Namespace, resumed: Record | None, policy: Policy | None) -> bool:
    if resumed is not None:  # A run stays where it began, though gymnax has been installed since.
        return resumed.flags[HOSTED]
    if policy is not None and policy.gymnasium and policy.env_name == args.env:
        return True
    return args.storage != "device" or not is_in_jax(args.env)


def _frames(agent: str | None) -> int:
    return AGENTS[agent].frames if agent in AGENTS else AGENTS["dqn"].frames


def _agent_for(env: Evaluator, name: str | None) -> str:
    suited = agents_for("train", type(env.actions))
    if name not in (None, *suited):
        raise InputError(f"{env.name} has {env.actions}, so --agent must be {' or '.join(suited)}.")
    return name or suited[0]


def _check_flags(args: argparse.Namespace, hosted: bool) -> None:
    if args.devices > 1 and (hosted or args.offline_data):
        raise InputError("--devices needs an environment in JAX, and no --offline-data.")
    if (args.low or args.high) and not args.offline_data:
        raise InputError("--low and --high are the limits of a robot's log, in --offline-data.")
    if args.storage == "device":
        return
    if not hosted or (is_in_jax(args.env) and not gym.has_name(args.env)):
        raise InputError(
            f"--storage {args.storage} needs an environment in Gymnasium, but this run's "
            f"{args.env} is in JAX."
        )


def _init_in_jax(trainer: OnlineTrainer, log: Episodes | None, seed: int) -> Run:
    key = jax.random.key(seed)
    if log is None:
        return trainer.init(key)
    # An untrained agent, which standardizes as the log asks.
    logged = trainer.buffer.buffers[1]
    start = OfflineTrainer(trainer.agent, logged, steps=1).init(key, log.fill(logged))
    return trainer.init(start.key, start)


def _init_on_host(
    args: argparse.Namespace,
    trainer: GymnasiumTrainer,
    log: Episodes | None,
    seed: int,
    folder: Path,
    opened: contextlib.ExitStack,
) -> Run:
    key, start = jax.random.key(seed), None
    if log is not None:
        start = trainers.untrained_run(trainer, log, key)
        key = start.key
    envs = gym.open_vector(args.env, trainer.num_envs, frames=_frames(args.agent))
    opened.callback(envs.close)
    storage = trainers.storage_of(args.storage, folder / f"storage-{seed}", with_log=bool(start))
    with as_input_error():
        run = trainer.init(key, envs, start, storage=storage)
        if log is not None:
            log.fill(run.buffer_state, source=1)
    return run


@jax.jit
def _warm_start(agent: Any, untrained: Any, params: Any) -> Any:
    return agent.warm_start(untrained, params)
