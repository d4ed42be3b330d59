"""The networks. The policy file describes `QNetwork` and `Actor`, by their layers' names."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxreplay_agents._base.actions import Actions, Bounds, Choices
from jaxreplay_agents._base.aliases import Observation
from jaxreplay_agents._base.observations import Shape, array_shapes
from jaxreplay_agents._learners.images import (
    Convolutions,
    default_convolutions,
    encode,
    has_large_images,
)
from jaxreplay_agents._learners.layers import LayerFactory, NoisyDense, dense, hidden_layers

_MIN_LOG_STD = -10
_MAX_LOG_STD = 2
_CRITIC_SCALE = 10  # It lets small weights reach large returns, in fewer updates.


class QNetwork(nn.Module):
    """Maps observations `[batch, ...]`, or a dict of them, to action values `[batch, num_actions]`.

    Attributes:
        num_actions: The number of outputs.
        hidden: The width of each dense ReLU layer.
        channels: The channels of each unpadded ReLU convolution. These come first, and need an
            image. In a dict, each image has its own.
        layer_norm: Whether to normalize each dense layer before its ReLU.
        dueling: Whether to sum a state value and centred advantages (Wang et al., 2016).
        value_scale: Multiplies that state value. Where returns dwarf the gaps between actions,
            it lets the network reach them with small weights.
        channels_first: Whether an image is `[channels, height, width]`, rather than `[height,
            width, channels]`. By default it is if its first axis is the shortest, and the other two
            are equal or both at least 16, as in (4, 84, 84).
        kernels: The side of each convolution's kernel. By default all are 3.
        strides: The stride of each. By default all are 1.
        pixel_scale: Multiplies images, as 1 / 255 does for bytes. A tuple has a factor for each
            image of a dict, in the order of their names.
        atoms: Above 1, the outputs are logits `[batch, num_actions, atoms]` over that many evenly
            spaced returns (Bellemare et al., 2017).
        min_value: The lowest of those returns, until `DQN` widens them.
        max_value: The highest.
        noise: Above 0, the dense layers are noisy (Fortunato et al., 2018), and this is the paper's
            sigma_0. They draw from the stream "noise", and have no noise without it.
        standardize: Whether to scale each feature by a mean and a deviation, which `DQN` averages
            over its batches. It leaves images as they are.
        image_axes: The numbers of axes that make a field an image: 2 for a grey one, 3 for one with
            channels, and 4 for a stack of those, whose frames become channels too.
    """

    num_actions: int
    hidden: tuple[int, ...] = (64, 64)
    channels: tuple[int, ...] = ()
    layer_norm: bool = False
    dueling: bool = False
    value_scale: float = 1.0
    channels_first: bool | None = None
    kernels: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    pixel_scale: float | tuple[float, ...] = 1.0
    atoms: int = 1
    min_value: float = -10.0
    max_value: float = 10.0
    noise: float = 0.0
    standardize: bool = False
    image_axes: tuple[int, ...] = (3, 4)

    @nn.compact
    def __call__(self, obs: Observation) -> jax.Array:
        if self.atoms > 1 and not self.min_value < self.max_value:
            raise ValueError(
                f"min_value is {self.min_value}, but must be below max_value, {self.max_value}."
            )
        x = encode(obs, Convolutions.of(self), standardize=self.standardize)
        layer = self._noisy_layers(x.shape[1]) if self.noise else dense
        x = hidden_layers(x, self.hidden, layer_norm=self.layer_norm, layer=layer)
        shape = (len(x), -1, self.atoms) if self.atoms > 1 else (len(x), -1)
        q = layer(self.num_actions * self.atoms, name="actions")(x).reshape(shape)
        if self.dueling:
            value = self.value_scale * layer(self.atoms, name="value")(x).reshape(shape)
            q = value + (q - q.mean(axis=1, keepdims=True))
        return q

    @nn.nowrap
    def _noisy_layers(self, inputs: int) -> LayerFactory:
        """Returns a stand-in for `dense`, to be called once for each layer, in their order.

        One random draw is split among all layers, since each draw is slow to compile.
        """
        widths = [inputs, *self.hidden, self.num_actions * self.atoms]
        sizes = [before + after for before, after in itertools.pairwise(widths)]
        sizes.append(widths[-2] + self.atoms)  # This is for the state value of a dueling network.
        draws = []
        if self.has_rng("noise"):
            normal = jax.random.normal(self.make_rng("noise"), (sum(sizes),))
            draws = jnp.split(normal, list(itertools.accumulate(sizes[:-1])))

        def layer(width: int, name: str) -> Callable[[jax.Array], jax.Array]:
            draw = draws.pop(0) if draws else None
            return functools.partial(NoisyDense(width, self.noise, name=name), draw=draw)

        return layer


class Actor(nn.Module):
    """Maps observations `[batch, ...]`, or a dict of them, to actions `[batch, len(low)]`.

    It flattens each observation, and standardizes it by the mean and deviation of the batch that
    `init` saw. These are kept among the parameters, and are never trained. A deviation has a floor,
    so a feature that hardly varied there cannot saturate the actions when it does.

    Attributes:
        low: The least value of each part of an action.
        high: The greatest.
        hidden: The width of each dense ReLU layer.
        channels: As for `QNetwork`, like the next five. Images are then convolved, and only the
            other fields are standardized.
    """

    low: Sequence[float]
    high: Sequence[float]
    hidden: Sequence[int] = (64, 64)
    channels: tuple[int, ...] = ()
    channels_first: bool | None = None
    kernels: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    pixel_scale: float | tuple[float, ...] = 1.0
    image_axes: tuple[int, ...] = (3, 4)

    def __post_init__(self) -> None:
        # These become tuples, since a module must be hashable and bounds often come as arrays.
        bounds = Bounds.of(self.low, self.high)
        self.low = bounds.low
        self.high = bounds.high
        self.hidden = tuple(self.hidden)
        super().__post_init__()

    @nn.compact
    def __call__(
        self, obs: Observation, *, unit: bool = False, gaussian: bool = False
    ) -> jax.Array | tuple[jax.Array, jax.Array]:
        """Returns the actions. With `unit`, they are on a scale where the bounds are -1 and 1.

        With `gaussian`, it returns the mean and the log deviation of what `tanh` squashes into
        unit actions.
        """
        x = encode(obs, Convolutions.of(self), standardize=True)
        x = hidden_layers(x, self.hidden, layer_norm=False)
        mean = dense(len(self.low), name="actions")(x)
        if gaussian:
            log_std = dense(len(self.low), name="log_std")(x)
            return mean, jnp.clip(log_std, _MIN_LOG_STD, _MAX_LOG_STD)
        unit_actions = jnp.tanh(mean)
        return unit_actions if unit else bounds_of(self).from_unit(unit_actions)


class Critic(nn.Module):
    """Maps observations, with unit actions or without, to values `[batch]`."""

    hidden: Sequence[int]
    layer_norm: bool = False
    convolutions: Convolutions = dataclasses.field(default_factory=Convolutions)

    @nn.compact
    def __call__(self, obs: Observation, action: jax.Array | None = None) -> jax.Array:
        x = encode(obs, self.convolutions, standardize=True)
        if action is not None:
            x = jnp.hstack([x, action])
        x = hidden_layers(x, self.hidden, layer_norm=self.layer_norm)
        return _CRITIC_SCALE * dense(1, name="value")(x)[:, 0]


def bounds_of(actor: Actor) -> Bounds:
    """Returns the action space of an actor."""
    return Bounds.of(actor.low, actor.high)


def choices_of(network: nn.Module) -> Choices:
    """Returns the action space of a Q-network."""
    return Choices(network.num_actions)


def default_actor(obs_shape: Shape, actions: Bounds) -> Actor:
    """Returns the actor that the commands use for these spaces."""
    convolutions = default_convolutions(obs_shape)
    hidden = (256, 256) if convolutions.channels else (64, 64)
    return Actor(actions.low, actions.high, hidden, **convolutions._asdict())


def default_q_network(obs_shape: Shape, actions: Choices) -> QNetwork:
    """Returns the Q-network that the commands use for these spaces."""
    convolutions = default_convolutions(obs_shape)
    if not convolutions.channels:
        return QNetwork(actions.count, layer_norm=True, dueling=True, value_scale=10.0)
    hidden = (512,) if has_large_images(obs_shape) else (128,)
    # Beside scaled images, a field in large units would drown them out.
    has_others = not all(map(convolutions.is_image, array_shapes(obs_shape)))
    return QNetwork(actions.count, hidden, standardize=has_others, **convolutions._asdict())


class NetworkSpec(NamedTuple):
    """A class of network that a policy file can hold. Its arguments go into the header."""

    module: type[nn.Module]
    space: type[Actions]
    actions: Callable[..., Actions]  # It returns the action space of such a network.

    @property
    def fields(self) -> list[str]:
        return fields_of(self.module)


def fields_of(dataclass: Any) -> list[str]:
    """Returns the names of the arguments of an agent, a network or a trainer."""
    names = (field.name for field in dataclasses.fields(dataclass))
    return [name for name in names if name not in ("parent", "name")]  # Flax adds these two.


Q_NETWORK = NetworkSpec(QNetwork, Choices, choices_of)
ACTOR = NetworkSpec(Actor, Bounds, bounds_of)
