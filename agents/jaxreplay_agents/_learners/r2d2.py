"""R2D2 (Kapturowski et al., 2019): recurrent Q-learning on prioritized sequences."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay._common.pytrees import STATIC, pytree_dataclass
from jaxreplay_agents._base.actions import Choices
from jaxreplay_agents._base.observations import Shape, count_rows
from jaxreplay_agents._base.pytrees import require_at_least
from jaxreplay_agents._learners.agent import AgentSpec, Recipe
from jaxreplay_agents._learners.dqn import online_recipe
from jaxreplay_agents._learners.images import Convolutions, encode
from jaxreplay_agents._learners.layers import KERNEL_INIT, dense, hidden_layers
from jaxreplay_agents._learners.networks import BEFORE_FORMAT_4, NetworkSpec
from jaxreplay_agents._learners.updates import GAMMA, Optimizer, TrainState, anneal, value_of
from jaxreplay_agents._learners.warm_start import restarted

_SLOPE = 1e-3  # The linear term of the value rescaling, which keeps its inverse Lipschitz.


def squash(value: Array) -> Array:
    """The scale that values are learned on, so that rewards need no clipping."""
    return jnp.sign(value) * (jnp.sqrt(jnp.abs(value) + 1) - 1) + _SLOPE * value


def unsquash(squashed: Array) -> Array:
    # The root of a quadratic, in the form that float32 does not cancel.
    shifted = jnp.abs(squashed) + 1 + _SLOPE
    root = 2 * shifted / (1 + jnp.sqrt(1 + 4 * _SLOPE * shifted))
    return jnp.sign(squashed) * (root**2 - 1)


def n_step_returns(reward: Array, discount: Array, next_value: Array, mask: Array, n: int) -> Array:
    """Each step's return in one window. It sums fewer than `n` rewards where the real steps end."""
    goes_on, returns = jnp.append(mask[1:], False), reward + discount * next_value
    for _ in range(n - 1):
        returns = reward + discount * jnp.where(goes_on, jnp.roll(returns, -1), next_value)
    return returns


def window_priority(errors: Array, learned: Array) -> Array:
    """Mostly the largest error, since a mean over many steps would wash the surprises out."""
    sizes = jnp.where(learned, jnp.abs(errors), 0)
    return 0.9 * sizes.max() + 0.1 * sizes.sum() / jnp.maximum(learned.sum(), 1)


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
    def __call__(self, obs: Any, memory: Array, mask: Array, burn_in: Array) -> tuple[Array, Array]:
        """Values `[batch, time, num_actions]`, and the memory after each step.

        The memory is held still where `mask` is false, and no gradient reaches a `burn_in` step.
        """
        rows = jax.tree.map(lambda field: field.reshape(mask.size, *field.shape[2:]), obs)
        x = encode(rows, Convolutions.of(self))
        x = hidden_layers(x, self.hidden, layer_norm=True)
        inputs = dense(3 * self.memory_size, name="gru_input")(x).reshape(*mask.shape, -1)
        kernel = self.param("gru_kernel", KERNEL_INIT, (self.memory_size, 3 * self.memory_size))

        def step(memory: Array, now: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            given, real, warming = now
            seen, recalled = jnp.split(given, 3, axis=1), jnp.split(memory @ kernel, 3, axis=1)
            reset, keep = nn.sigmoid(seen[0] + recalled[0]), nn.sigmoid(seen[1] + recalled[1])
            new = keep * memory + (1 - keep) * jnp.tanh(seen[2] + reset * recalled[2])
            new = jnp.where(warming[:, None], jax.lax.stop_gradient(new), new)
            memory = jnp.where(real[:, None], new, memory)
            return memory, memory

        _, memories = jax.lax.scan(step, memory, (inputs.swapaxes(0, 1), mask.T, burn_in.T))
        memories = memories.swapaxes(0, 1)
        advantages = dense(self.num_actions, name="actions")(memories)
        advantages -= advantages.mean(axis=-1, keepdims=True)
        return dense(1, name="value")(memories) + advantages, memories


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
    gamma: ArrayLike = GAMMA
    target_rate: ArrayLike = 0.05
    n_step: int = dataclasses.field(default=5, metadata=STATIC)
    optimizer: Optimizer = dataclasses.field(default=None, metadata=STATIC)

    def __post_init__(self) -> None:
        require_at_least(1, n_step=self.n_step)

    def init(self, key: Array, obs: Any) -> TrainState:
        """An untrained state, from a batch of observations."""
        inputs = _one_step(obs, self.initial_memory(count_rows(obs)))
        return TrainState.of(self.network.init(key, *inputs), self.optimizer)

    def warm_start(self, untrained: TrainState, params: Any) -> TrainState:
        """Returns a state from `init` with the `params` of another agent, and a new optimizer."""
        return restarted(untrained, params, self.optimizer)

    def initial_memory(self, count: int) -> Array:
        """The memory at the start of `count` episodes: zeros, `[count, memory_size]`."""
        return jnp.zeros((count, self.network.memory_size), jnp.float32)

    def act(self, params: Any, obs: Any, memory: Array) -> tuple[Array, Array]:
        """The greedy action for each of a batch of observations, and the memory to go on with."""
        q, memories = self._unroll(params, *_one_step(obs, memory))
        return jnp.argmax(q[:, 0], axis=-1).astype(jnp.int32), memories[:, 0]

    def learn(
        self, state: TrainState, key: Array, data: jxr.Window, weights: Array, progress: ArrayLike
    ) -> tuple[TrainState, Array, Array, Array]:
        """One update: the new state, the loss, each window's priority, and its new `extras`."""
        inputs, learned = jax.vmap(_with_last_obs)(data), data.mask & ~data.burn_in
        target_q, _ = self._unroll(state.target_params, *inputs)
        discount = jnp.where(data.terminated, 0.0, self.gamma)
        values_of = jax.vmap(jax.vmap(value_of))

        def loss_fn(params: Any) -> tuple[Array, tuple[Array, Array]]:
            q, memories = self._unroll(params, *inputs)
            next_value = unsquash(values_of(target_q[:, 1:], jnp.argmax(q[:, 1:], axis=-1)))
            returns = jax.vmap(n_step_returns, (0, 0, 0, 0, None))(
                data.reward, discount, next_value, data.mask, self.n_step
            )
            errors = jnp.where(learned, squash(returns) - values_of(q[:, :-1], data.action), 0)
            loss = jnp.sum(weights[:, None] * errors**2 / 2) / jnp.maximum(learned.sum(), 1)
            return loss, (errors, memories)

        (loss, (errors, memories)), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
        rate = anneal(self.learning_rate, self.final_learning_rate, progress)
        before = jnp.concatenate([inputs[1][:, None], memories[:, :-2]], axis=1)
        state = state.descend(grads, rate, self.target_rate, self.optimizer)
        return state, loss, jax.vmap(window_priority)(errors, learned), before

    def measure(
        self, state: TrainState, key: Array, data: jxr.Window, weights: Array
    ) -> dict[str, Array]:
        """Returns figures to log, by name. `q_value` is the mean value of a batch's actions."""
        q, _ = self._unroll(state.params, *jax.vmap(_with_last_obs)(data))
        taken = unsquash(jax.vmap(jax.vmap(value_of))(q[:, :-1], data.action))
        learned = data.mask & ~data.burn_in
        return {"q_value": jnp.average(taken, weights=weights[:, None] * learned)}

    def _unroll(self, params: Any, *inputs: Any) -> Any:
        return self.network.apply(params, *inputs)


def _one_step(obs: Any, memory: Array) -> tuple[Any, Array, Array, Array]:
    real = jnp.ones((len(memory), 1), bool)
    return jax.tree.map(lambda field: field[:, None], obs), memory, real, ~real


def _with_last_obs(window: jxr.Window) -> tuple[Any, Array, Array, Array]:
    """The network's inputs for one window, which go on to the `next_obs` of its last real step."""
    follows = jnp.insert(window.mask, 0, False)

    def join(obs: Array, next_obs: Array) -> Array:
        where = jnp.expand_dims(window.mask[:-1], range(1, obs.ndim))
        return jnp.concatenate([obs[:1], jnp.where(where, next_obs[:-1], obs[1:]), next_obs[-1:]])

    return (
        jax.tree.map(join, window.obs, window.next_obs),
        window.extras[window.mask.argmax()],
        jnp.append(window.mask, False) | follows,
        jnp.append(window.burn_in, False),
    )


def _online(obs_shape: Shape, actions: Choices) -> Recipe:
    recipe = online_recipe(obs_shape, actions)._replace(
        title="R2D2", replay="prioritized", alpha=0.9, beta=0.6, batch_size=16, num_envs=16
    )
    dqn: Any = recipe.agent
    if not (plain := dqn.network).channels:
        return recipe._replace(agent=R2D2(RecurrentQNetwork(actions.count)), steps=100_000)
    convolutions = Convolutions.of(plain)._asdict()
    network = RecurrentQNetwork(actions.count, plain.hidden, plain.hidden[0], **convolutions)
    rates = ("learning_rate", "final_learning_rate", "target_rate")
    return recipe._replace(agent=R2D2(network, **{name: getattr(dqn, name) for name in rates}))


_NETWORK = NetworkSpec(
    RecurrentQNetwork, Choices, lambda network: Choices(network.num_actions), BEFORE_FORMAT_4
)
SPEC = AgentSpec("r2d2", R2D2, (_NETWORK,), {"train": _online}, frames=1)
