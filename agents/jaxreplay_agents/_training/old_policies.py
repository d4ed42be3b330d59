"""The migration of policy files: what a header means where an earlier format left something out."""

import flax.linen as nn

from jaxreplay_agents._base.aliases import JsonObject
from jaxreplay_agents._learners.images import Convolutions
from jaxreplay_agents._learners.networks import Actor, QNetwork
from jaxreplay_agents._learners.r2d2 import RecurrentQNetwork

_HEADER_DEFAULTS: JsonObject = {
    "offline": False,  # It was added in format 2.
    "gymnasium": False,  # It was added in format 3.
    "first_seed": 0,  # It was added in format 4.
}

# These are the values that each network had before a file recorded them.
_NETWORK_DEFAULTS: dict[type[nn.Module], JsonObject] = {
    QNetwork: {
        "channels_first": False,
        "kernels": (),
        "strides": (),
        "pixel_scale": 1.0,
        "atoms": 1,
        "min_value": -10.0,
        "max_value": 10.0,
        "noise": 0.0,
        "standardize": False,
        "image_axes": (3,),
    },
    RecurrentQNetwork: {"image_axes": (3,)},
    Actor: Convolutions()._asdict(),
}


def migrated_header(header: JsonObject) -> JsonObject:
    """Returns a header with the entries of today's format, apart from the network's arguments."""
    return _HEADER_DEFAULTS | header


def migrated_arguments(module: type[nn.Module], stored: JsonObject) -> JsonObject:
    """Returns a header's arguments for this class of network, with those that it predates."""
    return _NETWORK_DEFAULTS.get(module, {}) | stored
