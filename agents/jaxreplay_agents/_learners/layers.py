"""The layers that the networks are made of. Their names are keys in the policy file."""

import functools
import math
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxreplay_agents._base.aliases import Observation, Params
from jaxreplay_agents._base.observations import flatten
from jaxreplay_agents._base.scaling import feature_scales

# This has the same variance as Flax's default, whose truncated normal takes seconds to compile on a
# CPU.
KERNEL_INIT = nn.initializers.lecun_uniform()
dense = functools.partial(nn.Dense, kernel_init=KERNEL_INIT)

# Like `dense`, it takes a width and a `name`, and returns a layer.
LayerFactory = Callable[..., Callable[[jax.Array], jax.Array]]


def hidden_layers(
    x: jax.Array, widths: Sequence[int], *, layer_norm: bool, layer: LayerFactory = dense
) -> jax.Array:
    """Returns `x` after a ReLU layer of each width, and adds those to the calling module."""
    for i, width in enumerate(widths):
        x = layer(width, name=f"dense_{i}")(x)
        if layer_norm:
            x = nn.LayerNorm(name=f"norm_{i}")(x)
        x = nn.relu(x)
    return x


class NoisyDense(nn.Module):
    """A dense layer whose weights have factorized Gaussian noise (Fortunato et al., 2018).

    `draw` is standard normal, one number for each input and output. With None there is no noise.
    """

    features: int
    noise: float  # This is the weights' first deviation, times the root of the number of inputs.

    @nn.compact
    def __call__(self, x: jax.Array, draw: jax.Array | None) -> jax.Array:
        inputs = x.shape[1]
        deviation = nn.initializers.constant(self.noise / math.sqrt(inputs))
        kernel = self.param("kernel", KERNEL_INIT, (inputs, self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        kernel_noise = self.param("kernel_noise", deviation, kernel.shape)
        bias_noise = self.param("bias_noise", deviation, bias.shape)
        y = x @ kernel + bias[None]
        if draw is None:
            return y
        factors = (jnp.sign(draw) * jnp.sqrt(jnp.abs(draw)))[None]
        rows, columns = jnp.split(factors, [inputs], axis=1)
        # The noisy kernel is never formed, since acting would need one for each environment.
        return y + ((x * rows) @ kernel_noise + bias_noise[None]) * columns


class Standardize(nn.Module):
    """Flattens observations, and scales them by the statistics of the batch that `init` saw."""

    @nn.compact
    def __call__(self, obs: Observation) -> jax.Array:
        x = flatten(obs)
        mean = self.param("mean", lambda _: _statistics(x)["mean"])
        scale = self.param("scale", lambda _: _statistics(x)["scale"])
        mean, scale = jax.lax.stop_gradient((mean, scale))
        return (x - mean[None]) / scale[None]


def track_statistics(params: Params, obs: Observation, rate: ArrayLike) -> Params:
    """Returns `params`, with `Standardize` moved `rate` of the way to this batch's statistics."""
    layers = params["params"]
    tracked = optax.incremental_update(_statistics(flatten(obs)), layers["obs"], rate)
    return {"params": layers | {"obs": tracked}}


def with_statistics(params: Params, *, source: Params) -> Params:
    """Returns `params`, with the `Standardize` layer of `source`.

    An optimizer's weight decay would otherwise move that layer, though it has no gradient.
    """

    def pick(path: Sequence[jax.tree_util.DictKey], new: jax.Array, old: jax.Array) -> jax.Array:
        name = "/".join(str(entry.key) for entry in path)
        return old if name in ("params/obs/mean", "params/obs/scale") else new

    return jax.tree_util.tree_map_with_path(pick, params, source)


def _statistics(x: jax.Array) -> dict[str, jax.Array]:
    return {"mean": x.mean(axis=0), "scale": feature_scales(x.mean(axis=0), _deviation(x))}


def _deviation(x: jax.Array) -> jax.Array:
    """Returns each feature's deviation, raised so that even a rare flag lies within ten of it."""
    farthest = jnp.abs(x - x.mean(axis=0, keepdims=True)).max(axis=0)
    raised = jnp.maximum(x.std(axis=0), farthest / 10)
    # The mean of a constant is rounded, which would pass for variation. Its range is exact.
    return jnp.minimum(raised, jnp.ptp(x, axis=0))
