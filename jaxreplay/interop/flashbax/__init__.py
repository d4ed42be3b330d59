"""flashbax 0.1.3's `make_*` functions, on jaxreplay's buffers. It never imports flashbax.

>>> from jaxreplay.interop import flashbax as fbx
>>> buffer = fbx.make_item_buffer(max_length=4, min_length=1, sample_batch_size=2)
>>> state = buffer.add(buffer.init(0), 7)
>>> buffer.sample(state, jax.random.key(0)).experience.tolist(), state.experience.tolist()
([7, 7], [[7, 0, 0, 0]])
"""

from jaxreplay.interop.flashbax._items import make_item_buffer, make_prioritised_item_buffer
from jaxreplay.interop.flashbax._mixer import make_mixer
from jaxreplay.interop.flashbax._pairs import make_flat_buffer, make_prioritised_flat_buffer
from jaxreplay.interop.flashbax._queue import make_trajectory_queue
from jaxreplay.interop.flashbax._windows import (
    make_prioritised_trajectory_buffer,
    make_trajectory_buffer,
)

__all__ = [
    "make_flat_buffer",
    "make_item_buffer",
    "make_mixer",
    "make_prioritised_flat_buffer",
    "make_prioritised_item_buffer",
    "make_prioritised_trajectory_buffer",
    "make_trajectory_buffer",
    "make_trajectory_queue",
]
