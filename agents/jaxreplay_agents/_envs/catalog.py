"""Environments by name: a built-in CartPole and Pendulum, and gymnax's."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay._common.pytrees import PyTree
from jaxreplay_agents._base.actions import Bounds
from jaxreplay_agents._base.aliases import EnvState, Limits
from jaxreplay_agents._base.errors import InputError, suggest
from jaxreplay_agents._envs.interface import Environment, StepOutput


@dataclasses.dataclass(frozen=True)
class CartPole:
    """A pole hinged on a cart, with Gymnasium's constants and Euler steps.

    The state and the observation are both [position, velocity, angle, angular velocity].
    """

    max_steps: int
    num_actions = 2

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jax.random.uniform(key, (4,), jnp.float32, -0.05, 0.05)
        return state, state

    def step(self, state: jax.Array, key: jax.Array, action: jax.Array) -> StepOutput:
        gravity = 9.8
        total_mass = 1.1
        pole_mass = 0.1
        half_length = 0.5
        force = 10.0
        seconds = 0.02
        max_position = 2.4
        max_angle = math.radians(12)

        _, velocity, angle, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        lever = pole_mass * half_length / total_mass

        push = jnp.where(action == 1, force, -force) / total_mass + lever * spin**2 * sin
        spin_rate = (gravity * sin - push * cos) / (4 / 3 * half_length - lever * cos**2)
        acceleration = push - lever * spin_rate * cos
        state = state + seconds * jnp.stack([velocity, acceleration, spin, spin_rate])

        fell = (jnp.abs(state[0]) > max_position) | (jnp.abs(state[2]) > max_angle)
        return state, state, jnp.float32(1), fell


@dataclasses.dataclass(frozen=True)
class Pendulum:
    """A rod to be swung upright by a weak motor, with Gymnasium's constants and Euler steps.

    The state is [angle, angular velocity], and the observation [cos, sin, angular velocity].
    """

    max_steps = 200
    action_bounds = ((-2.0,), (2.0,))

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jax.random.uniform(key, (2,), jnp.float32, -1, 1) * jnp.float32([math.pi, 1])
        return state, self._observe(state)

    def step(self, state: jax.Array, key: jax.Array, action: jax.Array) -> StepOutput:
        gravity = 10.0
        seconds = 0.05
        max_torque = 2
        max_spin = 8

        angle, spin = state
        torque = jnp.clip(action[0], -max_torque, max_torque)
        tilt = (angle + math.pi) % math.tau - math.pi
        cost = tilt**2 + 0.1 * spin**2 + 0.001 * torque**2

        spin_rate = 1.5 * gravity * jnp.sin(angle) + 3 * torque
        spin = jnp.clip(spin + seconds * spin_rate, -max_spin, max_spin)
        state = jnp.stack([tilt + seconds * spin, spin])
        return state, self._observe(state), -cost, jnp.bool_(False)

    def _observe(self, state: jax.Array) -> jax.Array:
        return jnp.stack([jnp.cos(state[0]), jnp.sin(state[0]), state[1]])


@dataclasses.dataclass(frozen=True)
class _Gymnax:
    """A gymnax environment without its automatic reset. Equal names share compiled code."""

    name: str
    num_actions: int | None
    action_bounds: Limits | None
    max_steps: int
    num_states: int | None  # It is set if the observation is one of so many numbered states.
    env: Any = dataclasses.field(compare=False, repr=False)
    params: PyTree = dataclasses.field(compare=False, repr=False)

    def reset(self, key: jax.Array) -> tuple[EnvState, jax.Array]:
        obs, state = self.env.reset_env(key, self.params)
        return _with_fixed_dtypes(state), self._encode(obs)

    def step(self, state: EnvState, key: jax.Array, action: jax.Array) -> StepOutput:
        obs, state, reward, terminated, _ = self.env.step_env(key, state, action, self.params)
        reward = jnp.reshape(reward, ())
        terminated = jnp.reshape(terminated, ())
        return _with_fixed_dtypes(state), self._encode(obs), reward, terminated

    def _encode(self, obs: jax.Array) -> jax.Array:
        if jnp.ndim(obs) == 0 and self.num_states:
            return jax.nn.one_hot(obs, self.num_states)
        # MinAtar's planes hold only 0 and 1, so booleans need a quarter of the replay memory.
        return jnp.asarray(obs, bool if self.name.endswith("-MinAtar") else jnp.float32)


def _with_fixed_dtypes(state: EnvState) -> EnvState:
    # gymnax states hold Python scalars, whose weak types would compile each loop twice.
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)


_BUILT_IN: dict[str, Environment] = {
    "CartPole-v0": CartPole(max_steps=200),
    "CartPole-v1": CartPole(max_steps=500),
    "Pendulum-v1": Pendulum(),
}


def jax_names() -> list[str]:
    """Returns the names that `make_env` takes with what is installed."""
    try:
        import gymnax
    except ImportError:
        return sorted(_BUILT_IN)
    return sorted({*_BUILT_IN, *gymnax.registered_envs})


def is_in_jax(name: str) -> bool:
    """Returns whether `make_env` takes this name. A built-in one needs no import of gymnax."""
    return name in _BUILT_IN or name in jax_names()


def make_env(name: str) -> Any:
    """Returns an `Environment`: `CartPole-v1`, `CartPole-v0`, `Pendulum-v1`, or any of gymnax's."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    return _make_gymnax(name)


def _make_gymnax(name: str) -> _Gymnax:
    try:
        import gymnax
        from gymnax.environments.spaces import Discrete
    except ImportError as error:
        raise InputError(
            f"{name!r} is not built in ({', '.join(_BUILT_IN)}), and gymnax, which has the other "
            f"environments, cannot be imported. Install it with: pip install 'gymnax>=1.1'"
        ) from error

    known = jax_names()
    if name not in known:
        hint = suggest(name, known) or f"Choose from {', '.join(known)}."
        raise InputError(f"there is no environment {name!r}. {hint}")
    env, params = gymnax.make(name)
    observed = env.observation_space(params)
    actions = env.action_space(params)
    num_states = int(observed.n) if isinstance(observed, Discrete) else None
    max_steps = int(params.max_steps_in_episode)
    if isinstance(actions, Discrete):
        return _Gymnax(name, int(actions.n), None, max_steps, num_states, env, params)
    if len(actions.shape) != 1:
        raise InputError(f"{name} has actions of shape {actions.shape}, but they must be vectors.")
    low = jnp.broadcast_to(actions.low, actions.shape)
    high = jnp.broadcast_to(actions.high, actions.shape)
    bounds = Bounds.of(low, high)
    return _Gymnax(name, None, (bounds.low, bounds.high), max_steps, num_states, env, params)


def name_of(env: Environment) -> str | None:
    """Returns the name by which `make_env` gives this environment, if it does."""
    if isinstance(env, _Gymnax):
        return env.name
    return next((name for name, known in _BUILT_IN.items() if known == env), None)
