"""A convolution that stays fast inside a compiled loop on a CPU.

XLA's fast convolutions there need one order of axes, and it reorders others only outside loops.
JAX's own gradients have other orders, and so take up to ten times as long in a training loop.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxreplay_agents._learners.layers import KERNEL_INIT

# Images are [batch, height, width, channels], and kernels [height, width, inputs, outputs].
_conv = functools.partial(jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))


class Convolution(nn.Module):
    """An unpadded convolution.

    Its kernel is that of a dense layer on a window's rows, columns and channels.
    """

    features: int
    size: int
    stride: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        _, height, width, depth = images.shape
        size = self.size
        if min(height, width) < size:
            raise ValueError(f"{self.name} has a kernel of {size}, but gets {height}x{width}.")
        kernel = self.param("kernel", KERNEL_INIT, (size * size * depth, self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,)).reshape(1, 1, 1, -1)
        if (size, self.stride) == (3, 1):  # For so small a window, a product is faster still.
            corners = [(i, j) for i in range(3) for j in range(3)]
            windows = [images[:, i : height - 2 + i, j : width - 2 + j] for i, j in corners]
            return jnp.concatenate(windows, axis=-1) @ kernel + bias
        convolve = _convolve_on_cpu if jax.default_backend() == "cpu" else _convolve
        return bias + convolve(images, kernel.reshape(size, size, depth, -1), self.stride)


def _convolve(images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    return _conv(images, kernel, (stride, stride), "VALID")


def _forward(
    images: jax.Array, kernel: jax.Array, stride: int
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return _convolve(images, kernel, stride), (images, kernel)


def _backward(
    stride: int, inputs: tuple[jax.Array, jax.Array], grads: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the usual gradients, each as a convolution with its axes in the fast order."""
    images, kernel = inputs
    size = len(kernel)
    dilation = (stride, stride)

    # Pixels that no window reached get zeros.
    padding = [(size - 1, size - 1 + (side - size) % stride) for side in images.shape[1:3]]
    flipped = kernel[::-1, ::-1].swapaxes(2, 3)
    image_grads = _conv(grads, flipped, (1, 1), padding, lhs_dilation=dilation)

    # The batch and the channels swap roles, so that the convolution sums over the batch.
    by_channel = images.swapaxes(0, 3)
    as_kernel = jnp.moveaxis(grads, 0, 2)
    sums = _conv(by_channel, as_kernel, (1, 1), "VALID", rhs_dilation=dilation)
    kernel_grads = jnp.moveaxis(sums[:, :size, :size], 0, 2)
    return image_grads, kernel_grads


_convolve_on_cpu = jax.custom_vjp(_convolve, nondiff_argnums=(2,))
_convolve_on_cpu.defvjp(_forward, _backward)
