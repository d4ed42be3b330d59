"""Names for the values that pass between agents, environments, buffers and files."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

import jaxreplay as jxr
from jaxreplay._common.pytrees import PyTree

# An array, or a dict of observations. In a batch, every array has the same leading axis.
Observation = PyTree
# An observation, or any value in its structure, of which only the shapes and dtypes are read.
ObservationSpec = PyTree
# A network's parameters, as Flax's `init` returns them.
Params = PyTree
# All that an agent learns, such as a `TrainState`. It has an attribute `params`, to act with.
AgentState = PyTree
# What a recurrent agent carries from step to step, as [batch, memory_size]. Others have None.
Memory = jax.Array | np.ndarray | None
# What an environment in JAX carries from step to step.
EnvState = PyTree

# A buffer that wraps no other.
PlainBuffer = jxr.Buffer | jxr.TrajectoryBuffer
# Any buffer that a trainer takes, and the state that its `init` returns.
ReplayBuffer = PlainBuffer | jxr.Mixed | jxr.Sharded
ReplayState = PyTree

# The least and the greatest value of each part of an action, or of a robot's command.
Limits = tuple[tuple[float, ...], tuple[float, ...]]
# One number for each part of an action.
Numbers = ArrayLike | Sequence[float]

# An object that is read from JSON, or is to be written as JSON.
JsonObject = dict[str, Any]
