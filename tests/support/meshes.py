"""One mesh of each kind over the suite's four devices. Both have an axis "data"."""

import jax
import numpy as np

FOUR_EXPLICIT = jax.make_mesh((4,), ("data",))
TWO_AUTOMATIC = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("model", "data"))
