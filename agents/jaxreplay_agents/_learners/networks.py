"""The networks. The policy file describes `QNetwork` and `Actor`, by their layers' names."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxreplay_agents._base.actions import Actions, Bounds, Choices
from jaxreplay_agents._base.scaling import feature_scales

# The same variance as Flax's default, whose truncated normal takes seconds to compile on a CPU.
_dense = functools.partial(nn.Dense, kernel_init=nn.initializers.lecun_uniform())


class QNetwork(nn.Module):
    """Maps observations `[batch, ...]` to action values `[batch, num_actions]`.

    Attributes:
        num_actions: The number of outputs.
        hidden: The width of each dense ReLU layer.
        channels: The channels of each unpadded 3x3 ReLU convolution, which come first and need
            each observation to be an image, with an axis of channels.
        layer_norm: Whether to normalize each dense layer before its ReLU.
        dueling: Whether to sum a state value and centred advantages (Wang et al., 2016).
        value_scale: Multiplies that state value. Where returns dwarf the gaps between actions,
            it lets the network reach them with small weights.
        channels_first: Whether an image is `[channels, height, width]`, rather than `[height,
            width, channels]`. By default it is if its first axis is the shortest, and the other two
            are equal or both at least 16, as in (4, 84, 84).
    """

    num_actions: int
    hidden: tuple[int, ...] = (64, 64)
    channels: tuple[int, ...] = ()
    layer_norm: bool = False
    dueling: bool = False
    value_scale: float = 1.0
    channels_first: bool | None = None

    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        x = jnp.asarray(obs, jnp.float32)
        if self.channels and x.ndim != 4:
            raise ValueError(
                f"an observation has shape {x.shape[1:]}, but convolutions need three axes: "
                f"height, width and channels."
            )
        first = (
            has_channels_first(x.shape[1:]) if self.channels_first is None else self.channels_first
        )
        if self.channels and first:
            x = jnp.moveaxis(x, 1, -1)
        for i, channels in enumerate(self.channels):
            x = nn.relu(_dense(channels, name=f"conv_{i}")(_patches(x)))
        x = _hidden_layers(x.reshape(len(x), -1), self.hidden, layer_norm=self.layer_norm)
        q = _dense(self.num_actions, name="actions")(x)
        if self.dueling:
            value = self.value_scale * _dense(1, name="value")(x)
            q = value + (q - q.mean(axis=1, keepdims=True))
        return q


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Whether an observation of this shape is, by all appearances, a channel-first image."""
    if len(shape) != 3:
        return False
    channels, side = shape[0], min(shape[1:])
    return channels < side and side >= (3 if shape[1] == shape[2] else 16)


class Actor(nn.Module):
    """Maps observations `[batch, ...]` to continuous actions `[batch, len(low)]`.

    It flattens each observation, and standardizes it by the mean and deviation of the batch that
    `init` saw. These are kept among the parameters, and are never trained. A deviation has a floor,
    so a feature that hardly varied there cannot saturate the actions when it does.

    Attributes:
        low: The least value of each part of an action.
        high: The greatest.
        hidden: The width of each dense ReLU layer.
    """

    low: Sequence[float]
    high: Sequence[float]
    hidden: Sequence[int] = (64, 64)

    def __post_init__(self) -> None:
        # As tuples, since a module must be hashable and bounds often come as arrays.
        bounds = Bounds.of(self.low, self.high)
        self.low, self.high, self.hidden = bounds.low, bounds.high, tuple(self.hidden)
        super().__post_init__()

    @nn.compact
    def __call__(self, obs: jax.Array, *, unit: bool = False) -> jax.Array:
        """The actions; with `unit`, on a scale where the bounds are -1 and 1."""
        x = _hidden_layers(_Standardize(name="obs")(obs), self.hidden, layer_norm=False)
        actions = jnp.tanh(_dense(len(self.low), name="actions")(x))
        return actions if unit else bounds_of(self).from_unit(actions)


def bounds_of(actor: Actor) -> Bounds:
    return Bounds.of(actor.low, actor.high)


class NetworkSpec(NamedTuple):
    """A class of network that a policy file can hold. Its arguments go into the header."""

    module: type[nn.Module]
    space: type[Actions]
    actions: Callable[[Any], Actions]  # From a network to its action space.
    earlier: Mapping[str, Any] = {}  # What a file means that is older than one of the arguments.

    @property
    def fields(self) -> list[str]:
        names = (field.name for field in dataclasses.fields(self.module))
        return [name for name in names if name not in ("parent", "name")]  # Flax adds these two.


Q_NETWORK = NetworkSpec(
    QNetwork, Choices, lambda network: Choices(network.num_actions), {"channels_first": False}
)
ACTOR = NetworkSpec(Actor, Bounds, bounds_of)


class Critic(nn.Module):
    """Maps observations, with unit actions or without, to values `[batch]`."""

    hidden: Sequence[int]

    @nn.compact
    def __call__(self, obs: jax.Array, action: jax.Array | None = None) -> jax.Array:
        x = _Standardize(name="obs")(obs)
        x = x if action is None else jnp.hstack([x, action])
        x = _hidden_layers(x, self.hidden, layer_norm=False)
        # The factor lets small weights reach large returns, in fewer updates.
        return 10 * _dense(1, name="value")(x)[:, 0]


class _Standardize(nn.Module):
    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        x = jnp.asarray(obs, jnp.float32).reshape(len(obs), -1)
        mean = self.param("mean", lambda _: x.mean(axis=0))
        scale = self.param("scale", lambda _: feature_scales(mean, _deviation(x)))
        mean, scale = jax.lax.stop_gradient((mean, scale))
        return (x - mean[None]) / scale[None]


def _deviation(x: jax.Array) -> jax.Array:
    """Each feature's deviation, raised until even a rare flag is within ten of it from the mean."""
    farthest = jnp.abs(x - x.mean(axis=0, keepdims=True)).max(axis=0)
    # The mean of a constant is rounded, which would pass for variation. Its range is exact.
    return jnp.minimum(jnp.maximum(x.std(axis=0), farthest / 10), jnp.ptp(x, axis=0))


def _hidden_layers(x: jax.Array, widths: Sequence[int], *, layer_norm: bool) -> jax.Array:
    for i, width in enumerate(widths):
        x = _dense(width, name=f"dense_{i}")(x)
        x = nn.relu(nn.LayerNorm(name=f"norm_{i}")(x) if layer_norm else x)
    return x


def _patches(images: jax.Array) -> jax.Array:
    """Each 3x3 window as one vector, on which a dense layer is a convolution.

    Inside a loop on a CPU, this trains faster than `nn.Conv`.
    """
    _, height, width, _ = images.shape
    windows = [images[:, i : height - 2 + i, j : width - 2 + j] for i in range(3) for j in range(3)]
    return jnp.concatenate(windows, axis=-1)
