"""The Q-network that the command line trains and the policy file describes."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

# The same variance as Flax's default, whose truncated normal takes seconds to compile on a CPU.
_dense = functools.partial(nn.Dense, kernel_init=nn.initializers.lecun_uniform())


class QNetwork(nn.Module):
    """Maps observations `[batch, ...]` to action values `[batch, num_actions]`.

    Attributes:
        num_actions: The number of outputs.
        hidden: The width of each dense ReLU layer.
        channels: The channels of each unpadded 3x3 ReLU convolution, which come first and need
            observations of shape `[batch, height, width, channels]`.
        layer_norm: Whether to normalize each dense layer before its ReLU.
        dueling: Whether to sum a state value and centred advantages (Wang et al., 2016).
        value_scale: Multiplies that state value. Where returns dwarf the gaps between actions,
            it lets the network reach them with small weights.
    """

    num_actions: int
    hidden: tuple[int, ...] = (64, 64)
    channels: tuple[int, ...] = ()
    layer_norm: bool = False
    dueling: bool = False
    value_scale: float = 1.0

    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        # The layers' names are part of the policy file's format.
        x = jnp.asarray(obs, jnp.float32)
        for i, channels in enumerate(self.channels):
            x = nn.relu(_dense(channels, name=f"conv_{i}")(_patches(x)))
        x = x.reshape(len(x), -1)
        for i, width in enumerate(self.hidden):
            x = _dense(width, name=f"dense_{i}")(x)
            x = nn.relu(nn.LayerNorm(name=f"norm_{i}")(x) if self.layer_norm else x)
        q = _dense(self.num_actions, name="actions")(x)
        if self.dueling:
            value = self.value_scale * _dense(1, name="value")(x)
            q = value + (q - q.mean(axis=1, keepdims=True))
        return q


def _patches(images: jax.Array) -> jax.Array:
    """Each 3x3 window as one vector, on which a dense layer is a convolution.

    Inside a loop on a CPU, this trains faster than `nn.Conv`.
    """
    _, height, width, _ = images.shape
    windows = [images[:, i : height - 2 + i, j : width - 2 + j] for i in range(3) for j in range(3)]
    return jnp.concatenate(windows, axis=-1)
