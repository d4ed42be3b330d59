"""R2D2 (Kapturowski et al., 2019): recurrent Q-learning on prioritized sequences."""

import dataclasses
from typing import NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay._common.pytrees import STATIC, pytree_dataclass
from jaxreplay_agents._base.actions import Choices
from jaxreplay_agents._base.aliases import Observation, Params
from jaxreplay_agents._base.checks import require_at_least
from jaxreplay_agents._base.observations import Shape
from jaxreplay_agents._base.trees import count_rows
from jaxreplay_agents._learners.dqn import DQN, online_recipe
from jaxreplay_agents._learners.images import Convolutions, encode
from jaxreplay_agents._learners.layers import KERNEL_INIT, dense, hidden_layers
from jaxreplay_agents._learners.networks import NetworkSpec, choices_of
from jaxreplay_agents._learners.recipe import AgentSpec, Recipe
from jaxreplay_agents._learners.train_state import Optimizer, TrainState, anneal
from jaxreplay_agents._learners.transitions import DEFAULT_GAMMA, action_value
from jaxreplay_agents._learners.warm_start import with_trained_params

_SLOPE = 1e-3  # This linear term of the value rescaling keeps its inverse Lipschitz.


def squash(value: Array) -> Array:
    """Returns a value on the scale that it is learned on, so that rewards need no clipping."""
    return jnp.sign(value) * (jnp.sqrt(jnp.abs(value) + 1) - 1) + _SLOPE * value


def unsquash(squashed: Array) -> Array:
    """Returns the value that `squash` maps to this."""
    # This is the root of a quadratic, in the form that float32 does not cancel.
    shifted = jnp.abs(squashed) + 1 + _SLOPE
    root = 2 * shifted / (1 + jnp.sqrt(1 + 4 * _SLOPE * shifted))
    return jnp.sign(squashed) * (root**2 - 1)


def n_step_returns(reward: Array, discount: Array, next_value: Array, mask: Array, n: int) -> Array:
    """Returns each step's return in one window.

    It sums fewer than `n` rewards where the real steps end.
    """
    has_next = jnp.append(mask[1:], False)
    returns = reward + discount * next_value
    for _ in range(n - 1):
        returns = reward + discount * jnp.where(has_next, jnp.roll(returns, -1), next_value)
    return returns


def window_priority(errors: Array, in_loss: Array) -> Array:
    """Returns a mix of the largest and the mean error, since a mean alone would hide surprises."""
    sizes = jnp.where(in_loss, jnp.abs(errors), 0)
    return 0.9 * sizes.max() + 0.1 * sizes.sum() / jnp.maximum(in_loss.sum(), 1)


class RecurrentQNetwork(nn.Module):
    """Dense layers, a GRU and a dueling head, over sequences of observations.

    Attributes:
        num_actions: The number of outputs.
        hidden: The width of each dense ReLU layer before the GRU. They are layer-normed.
        memory_size: The width of the GRU's state.
        channels: As for `QNetwork`, like the next five.
    """

    num_actions: int
    hidden: tuple[int, ...] = (64,)
    memory_size: int = 64
    channels: tuple[int, ...] = ()
    channels_first: bool | None = None
    kernels: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    pixel_scale: float | tuple[float, ...] = 1.0
    image_axes: tuple[int, ...] = (3, 4)

    @nn.compact
    def __call__(
        self, obs: Observation, memory: Array, mask: Array, burn_in: Array
    ) -> tuple[Array, Array]:
        """Returns the values `[batch, time, num_actions]`, and the memory after each step.

        The memory is held still where `mask` is false, and no gradient reaches a `burn_in` step.
        """
        rows = jax.tree.map(lambda field: field.reshape(mask.size, *field.shape[2:]), obs)
        x = encode(rows, Convolutions.of(self))
        x = hidden_layers(x, self.hidden, layer_norm=True)
        inputs = dense(3 * self.memory_size, name="gru_input")(x).reshape(*mask.shape, -1)
        kernel = self.param("gru_kernel", KERNEL_INIT, (self.memory_size, 3 * self.memory_size))

        def step(memory: Array, at_step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            gates_from_input, is_real, is_burn_in = at_step
            input_reset, input_keep, input_new = jnp.split(gates_from_input, 3, axis=1)
            memory_reset, memory_keep, memory_new = jnp.split(memory @ kernel, 3, axis=1)
            reset = nn.sigmoid(input_reset + memory_reset)
            keep = nn.sigmoid(input_keep + memory_keep)
            new = keep * memory + (1 - keep) * jnp.tanh(input_new + reset * memory_new)
            new = jnp.where(is_burn_in[:, None], jax.lax.stop_gradient(new), new)
            memory = jnp.where(is_real[:, None], new, memory)
            return memory, memory

        _, memories = jax.lax.scan(step, memory, (inputs.swapaxes(0, 1), mask.T, burn_in.T))
        memories = memories.swapaxes(0, 1)
        advantages = dense(self.num_actions, name="actions")(memories)
        advantages -= advantages.mean(axis=-1, keepdims=True)
        return dense(1, name="value")(memories) + advantages, memories


class _Inputs(NamedTuple):
    """The arguments of a `RecurrentQNetwork`."""

    obs: Observation  # [batch, time, ...]
    memory: Array  # float32[batch, memory_size], before the first step
    mask: Array  # bool[batch, time]
    burn_in: Array  # bool[batch, time]


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class R2D2:
    """Double Q-learning of n-step returns over the `Window`s of a `jxr.Sequences` view.

    A trainer stores the memory with which each step was taken in its `extras`. A window is
    unrolled from the stored memory of its first step, through the burn-in. The memories that an
    update computes after the burn-in then replace the stored ones, by `update_items`.

    Attributes:
        network: A `RecurrentQNetwork`, or a Flax module with its `memory_size` and its call.
        learning_rate: Adam's step size at the start of the run.
        final_learning_rate: The step size at its end, reached along a straight line.
        gamma: The discount of each step.
        target_rate: The share of the way to the online network that the target moves per update.
        n_step: The rewards in each target, where the window has so many left.
        optimizer: Any optax transformation, in place of Adam and both learning rates.
    """

    network: RecurrentQNetwork = dataclasses.field(metadata=STATIC)
    _: dataclasses.KW_ONLY
    learning_rate: ArrayLike = 3e-3
    final_learning_rate: ArrayLike = 0.0
    gamma: ArrayLike = DEFAULT_GAMMA
    target_rate: ArrayLike = 0.05
    n_step: int = dataclasses.field(default=5, metadata=STATIC)
    optimizer: Optimizer = dataclasses.field(default=None, metadata=STATIC)

    def __post_init__(self) -> None:
        require_at_least(1, n_step=self.n_step)

    def init(self, key: Array, obs: Observation) -> TrainState:
        """Returns an untrained state, from a batch of observations."""
        inputs = _one_step(obs, self.initial_memory(count_rows(obs)))
        return TrainState.create(self.network.init(key, *inputs), self.optimizer)

    def warm_start(self, untrained: TrainState, params: Params) -> TrainState:
        """Returns a state from `init` with the `params` of another agent, and a new optimizer."""
        return with_trained_params(untrained, params, self.optimizer)

    def initial_memory(self, count: int) -> Array:
        """Returns the memory at the start of `count` episodes: zeros, `[count, memory_size]`."""
        return jnp.zeros((count, self.network.memory_size), jnp.float32)

    def act(self, params: Params, obs: Observation, memory: Array) -> tuple[Array, Array]:
        """Returns the greedy action for each of a batch of observations, and the next memory."""
        q, memories = self._unroll(params, _one_step(obs, memory))
        return jnp.argmax(q[:, 0], axis=-1).astype(jnp.int32), memories[:, 0]

    def learn(
        self, state: TrainState, key: Array, data: jxr.Window, weights: Array, progress: ArrayLike
    ) -> tuple[TrainState, Array, Array, Array]:
        """Makes one update on a batch of windows.

        Returns the new state, the loss, each window's priority, and its new `extras`.
        """
        inputs = jax.vmap(_with_last_obs)(data)
        in_loss = data.mask & ~data.burn_in
        target_q, _ = self._unroll(state.target_params, inputs)
        discount = jnp.where(data.terminated, 0.0, self.gamma)

        def loss_fn(params: Params) -> tuple[Array, tuple[Array, Array]]:
            q, memories = self._unroll(params, inputs)
            next_target_q = target_q[:, 1:]
            next_action = jnp.argmax(q[:, 1:], axis=-1)
            next_value = unsquash(_action_values(next_target_q, next_action))
            returns = jax.vmap(n_step_returns, in_axes=(0, 0, 0, 0, None))(
                data.reward, discount, next_value, data.mask, self.n_step
            )
            errors = squash(returns) - _action_values(q[:, :-1], data.action)
            errors = jnp.where(in_loss, errors, 0)
            loss = jnp.sum(weights[:, None] * errors**2 / 2) / jnp.maximum(in_loss.sum(), 1)
            return loss, (errors, memories)

        (loss, (errors, memories)), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
        rate = anneal(self.learning_rate, self.final_learning_rate, progress)
        # A step stores the memory from before it, and the unroll is one step longer than a window.
        new_extras = jnp.concatenate([inputs.memory[:, None], memories[:, :-2]], axis=1)
        state = state.descend(grads, rate, self.target_rate, self.optimizer)
        priorities = jax.vmap(window_priority)(errors, in_loss)
        return state, loss, priorities, new_extras

    def measure(
        self, state: TrainState, key: Array, data: jxr.Window, weights: Array
    ) -> dict[str, Array]:
        """Returns figures to log, by name. `q_value` is the mean value of a batch's actions."""
        q, _ = self._unroll(state.params, jax.vmap(_with_last_obs)(data))
        taken = unsquash(_action_values(q[:, :-1], data.action))
        in_loss = data.mask & ~data.burn_in
        return {"q_value": jnp.average(taken, weights=weights[:, None] * in_loss)}

    def _unroll(self, params: Params, inputs: _Inputs) -> tuple[Array, Array]:
        """Returns the values at each step, and the memory after each."""
        return cast(tuple[Array, Array], self.network.apply(params, *inputs))


def _action_values(q: Array, action: Array) -> Array:
    """Returns the value of one action at each step of each window."""
    return jax.vmap(jax.vmap(action_value))(q, action)


def _one_step(obs: Observation, memory: Array) -> _Inputs:
    """Returns the network's inputs for sequences of one step each."""
    mask = jnp.ones((len(memory), 1), bool)
    sequences = jax.tree.map(lambda field: field[:, None], obs)
    return _Inputs(sequences, memory, mask, burn_in=~mask)


def _with_last_obs(window: jxr.Window) -> _Inputs:
    """Returns the network's inputs for one window, up to the `next_obs` of its last real step."""
    follows_real_step = jnp.insert(window.mask, 0, False)

    def join(obs: Array, next_obs: Array) -> Array:
        is_real = jnp.expand_dims(window.mask[:-1], range(1, obs.ndim))
        first = obs[:1]
        middle = jnp.where(is_real, next_obs[:-1], obs[1:])
        return jnp.concatenate([first, middle, next_obs[-1:]])

    return _Inputs(
        obs=jax.tree.map(join, window.obs, window.next_obs),
        memory=window.extras[window.mask.argmax()],
        mask=jnp.append(window.mask, False) | follows_real_step,
        burn_in=jnp.append(window.burn_in, False),
    )


def _online_recipe(obs_shape: Shape, actions: Choices) -> Recipe:
    recipe = online_recipe(obs_shape, actions)._replace(
        title="R2D2", replay="prioritized", alpha=0.9, beta=0.6, batch_size=16, num_envs=16
    )
    dqn = cast(DQN, recipe.agent)
    if not dqn.network.channels:
        return recipe._replace(agent=R2D2(RecurrentQNetwork(actions.count)), steps=100_000)

    # On images, it takes the sizes and the rates of DQN.
    hidden = dqn.network.hidden
    convolutions = Convolutions.of(dqn.network)._asdict()
    agent = R2D2(
        RecurrentQNetwork(actions.count, hidden, memory_size=hidden[0], **convolutions),
        learning_rate=dqn.learning_rate,
        final_learning_rate=dqn.final_learning_rate,
        target_rate=dqn.target_rate,
    )
    return recipe._replace(agent=agent)


_NETWORK = NetworkSpec(RecurrentQNetwork, Choices, choices_of)
SPEC = AgentSpec("r2d2", R2D2, (_NETWORK,), {"train": _online_recipe}, frames=1)
