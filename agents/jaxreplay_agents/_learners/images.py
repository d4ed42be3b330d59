"""Which fields of an observation are images, and how a network turns all fields into features."""

from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxreplay_agents._base.aliases import Observation
from jaxreplay_agents._base.observations import Shape, array_shapes, arrays_in, flatten
from jaxreplay_agents._learners.convolution import Convolution
from jaxreplay_agents._learners.layers import Standardize

_SMALLEST_SIDE = 3
_SMALLEST_GREY_SIDE = 32  # A smaller array with two axes is more likely a stack of vectors.
_SMALLEST_OBLONG_SIDE = 16  # An image that is not square needs this to pass for channels first.
_LARGE_SIDE = 64
_DEFAULT_KERNEL = 3


class Convolutions(NamedTuple):
    """The arguments of a network that concern images. `QNetwork` documents them."""

    channels: tuple[int, ...] = ()
    channels_first: bool | None = None
    kernels: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    pixel_scale: float | tuple[float, ...] = 1.0
    image_axes: tuple[int, ...] = (3, 4)

    @classmethod
    def of(cls, network: nn.Module) -> "Convolutions":
        """Returns the arguments of this network."""
        return cls._make(getattr(network, name) for name in cls._fields)

    def is_image(self, shape: Sequence[int]) -> bool:
        """Returns whether a field of this shape, without a batch axis, is convolved."""
        return bool(self.channels) and len(shape) in self.image_axes

    def other_fields(self, obs: Observation) -> list[jax.Array]:
        """Returns the fields of a batch that are not convolved."""
        return [field for field in arrays_in(obs) if not self.is_image(field.shape[1:])]


# These are the convolutions of Young and Tian (2019), and of Mnih et al. (2015).
_FOR_SMALL_IMAGES = Convolutions(channels=(16,))
_FOR_LARGE_IMAGES = Convolutions(channels=(32, 64, 64), kernels=(8, 4, 3), strides=(4, 2, 1))


def default_convolutions(obs_shape: Shape) -> Convolutions:
    """Returns the convolutions that suit an observation. They have no channels if none do."""
    images = _image_shapes(obs_shape)
    if not images:
        return Convolutions()
    orders = {has_channels_first(shape) for shape in images if len(shape) > 2}
    # Where the images disagree, None lets each one's shape decide.
    channels_first = orders.pop() if len(orders) == 1 else None
    sizes = _FOR_LARGE_IMAGES if has_large_images(obs_shape) else _FOR_SMALL_IMAGES
    return sizes._replace(
        channels_first=channels_first,
        image_axes=tuple(sorted({len(shape) for shape in images})),
    )


def has_large_images(obs_shape: Shape) -> bool:
    """Returns whether an observation has images, and all of them are large."""
    images = _image_shapes(obs_shape)
    return bool(images) and all(_shorter_side(shape) >= _LARGE_SIDE for shape in images)


def has_channels_first(shape: Sequence[int]) -> bool:
    """Returns whether an image, or each of a stack, has by all appearances its channels first."""
    channels, height, width = shape[-3:]
    side = min(height, width)
    smallest_side = _SMALLEST_SIDE if height == width else _SMALLEST_OBLONG_SIDE
    return channels < side and side >= smallest_side


def _image_shapes(obs_shape: Shape) -> list[tuple[int, ...]]:
    """Returns the shapes of the fields that are taken for images.

    A network tells images by their number of axes, so either all fields with so many are images,
    or none is.
    """
    images = []
    for axes, least in [(2, _SMALLEST_GREY_SIDE), (3, _SMALLEST_SIDE), (4, _SMALLEST_SIDE)]:
        shapes = [shape for shape in array_shapes(obs_shape) if len(shape) == axes]
        if all(_shorter_side(shape) >= least for shape in shapes):
            images += shapes
    return images


def _shorter_side(shape: tuple[int, ...]) -> int:
    if len(shape) == 2 or has_channels_first(shape):
        return min(shape[-2:])
    return min(shape[-3:-1])


def encode(obs: Observation, convolutions: Convolutions, *, standardize: bool = False) -> jax.Array:
    """Returns a batch as float32[batch, features], and adds its layers to the calling module.

    Images are convolved, and the fields are flattened and joined in the order of their names. With
    `standardize`, the images come first, and the other fields follow standardized.
    """
    fields = arrays_in(obs)
    image_indices = [i for i, field in enumerate(fields) if convolutions.is_image(field.shape[1:])]
    if convolutions.channels and not image_indices:
        shapes = ", ".join(str(field.shape[1:]) for field in fields)
        raise ValueError(
            f"an observation has shape {shapes}, but convolutions need three axes: height, width "
            f"and channels. Or another number of them that image_axes has."
        )
    scales = _pixel_scales(convolutions.pixel_scale, len(image_indices))
    for number, index in enumerate(image_indices):
        images = _channels_last(jnp.asarray(fields[index]), convolutions.channels_first)
        images = images.astype(jnp.float32) * scales[number]
        prefix = f"image_{number}_" if number else ""
        fields[index] = _convolve(images, convolutions, prefix)
    if not standardize:
        return flatten(fields)

    features = [fields[index] for index in image_indices]
    others = convolutions.other_fields(obs)
    if others:
        features.append(Standardize(name="obs")(others))
    return flatten(features)


def _pixel_scales(given: float | tuple[float, ...], count: int) -> Sequence[float]:
    """Returns a factor for each of `count` images."""
    if not isinstance(given, tuple):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"pixel_scale is {given}, but an observation has {count} images.")
    return given


def _channels_last(images: jax.Array, channels_first: bool | None) -> jax.Array:
    """Returns [batch, height, width, channels]. A stack's frames become channels, oldest first."""
    if images.ndim == 3:
        return images[..., None]
    if channels_first is None:
        channels_first = has_channels_first(images.shape[1:])
    if channels_first:
        images = jnp.moveaxis(images, -3, -1)
    if images.ndim == 5:
        images = jnp.moveaxis(images, 1, -2)
    return images.reshape(*images.shape[:3], -1)


def _convolve(images: jax.Array, convolutions: Convolutions, prefix: str) -> jax.Array:
    """Returns the images after every convolution. The layers' names begin with `prefix`."""
    channels = convolutions.channels
    kernels = convolutions.kernels or [_DEFAULT_KERNEL] * len(channels)
    strides = convolutions.strides or [1] * len(channels)
    if not len(channels) == len(kernels) == len(strides):
        raise ValueError(
            f"channels is {channels}, kernels {kernels} and strides {strides}, but each needs one "
            f"number for each convolution."
        )
    for depth, sizes in enumerate(zip(channels, kernels, strides, strict=True)):
        images = nn.relu(Convolution(*sizes, name=f"{prefix}conv_{depth}")(images))
    return images
