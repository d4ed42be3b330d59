"""Which fields of an observation are images, and how a network turns all fields into features."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxreplay_agents._base.observations import Shape, array_shapes, arrays_in, flatten
from jaxreplay_agents._learners.convolution import Convolution
from jaxreplay_agents._learners.layers import Standardize

_SMALLEST_SIDE = 3
_SMALLEST_GREY_SIDE = 32  # A smaller array with two axes is more likely a stack of vectors.
_LARGE_SIDE = 64


class Convolutions(NamedTuple):
    """The arguments of a network that concern images. `QNetwork` documents them."""

    channels: tuple[int, ...] = ()
    channels_first: bool | None = None
    kernels: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    pixel_scale: float | tuple[float, ...] = 1.0
    image_axes: tuple[int, ...] = (3, 4)

    @classmethod
    def of(cls, network: Any) -> "Convolutions":
        return cls._make(getattr(network, name) for name in cls._fields)

    def is_image(self, shape: Sequence[int]) -> bool:
        """Returns whether a field of this shape, without a batch axis, is convolved."""
        return bool(self.channels) and len(shape) in self.image_axes

    def other_fields(self, obs: Any) -> list[Any]:
        """Returns the fields of a batch that are not convolved."""
        return [field for field in arrays_in(obs) if not self.is_image(field.shape[1:])]


# The convolutions of Young and Tian (2019), and of Mnih et al. (2015).
_FOR_SMALL_IMAGES = Convolutions(channels=(16,))
_FOR_LARGE_IMAGES = Convolutions(channels=(32, 64, 64), kernels=(8, 4, 3), strides=(4, 2, 1))


def default_convolutions(obs_shape: Shape) -> Convolutions:
    """Returns the convolutions that suit an observation. They have no channels if none do."""
    images = _image_shapes(obs_shape)
    if not images:
        return Convolutions()
    orders = {has_channels_first(shape) for shape in images if len(shape) > 2}
    sizes = _FOR_LARGE_IMAGES if has_large_images(obs_shape) else _FOR_SMALL_IMAGES
    return sizes._replace(
        channels_first=orders.pop() if len(orders) == 1 else None,
        image_axes=tuple(sorted({len(shape) for shape in images})),
    )


def has_large_images(obs_shape: Shape) -> bool:
    images = _image_shapes(obs_shape)
    return bool(images) and all(_shorter_side(shape) >= _LARGE_SIDE for shape in images)


def has_channels_first(shape: Sequence[int]) -> bool:
    """Returns whether an image, or each of a stack, has by all appearances its channels first."""
    channels, height, width = shape[-3:]
    side = min(height, width)
    return channels < side and side >= (_SMALLEST_SIDE if height == width else 16)


def _image_shapes(obs_shape: Shape) -> list[tuple[int, ...]]:
    """A network tells images by their number of axes, so all fields with so many must be ones."""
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


def encode(obs: Any, convolutions: Convolutions, *, standardize: bool = False) -> jax.Array:
    """Returns float32[batch, features]. It adds its layers to the module that calls it.

    Images are convolved, and the fields are flattened and joined in the order of their names. With
    `standardize`, the images come first, and the other fields follow standardized.
    """
    fields = arrays_in(obs)
    places = [i for i, field in enumerate(fields) if convolutions.is_image(field.shape[1:])]
    if convolutions.channels and not places:
        shapes = ", ".join(str(field.shape[1:]) for field in fields)
        raise ValueError(
            f"an observation has shape {shapes}, but convolutions need three axes: height, width "
            f"and channels. Or another number of them that image_axes has."
        )
    scales = _pixel_scales(convolutions.pixel_scale, len(places))
    for number, place in enumerate(places):
        images = _channels_last(jnp.asarray(fields[place]), convolutions.channels_first)
        images = images.astype(jnp.float32) * scales[number]
        fields[place] = _convolve(images, convolutions, f"image_{number}_" if number else "")
    if not standardize:
        return flatten(fields)

    features = [fields[place] for place in places]
    if others := convolutions.other_fields(obs):
        features.append(Standardize(name="obs")(others))
    return flatten(features)


def _pixel_scales(given: float | tuple[float, ...], count: int) -> Sequence[float]:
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
    channels = convolutions.channels
    kernels = convolutions.kernels or [3] * len(channels)
    strides = convolutions.strides or [1] * len(channels)
    if not len(channels) == len(kernels) == len(strides):
        raise ValueError(
            f"channels is {channels}, kernels {kernels} and strides {strides}, but each needs one "
            f"number for each convolution."
        )
    for depth, sizes in enumerate(zip(channels, kernels, strides, strict=True)):
        images = nn.relu(Convolution(*sizes, name=f"{prefix}conv_{depth}")(images))
    return images
