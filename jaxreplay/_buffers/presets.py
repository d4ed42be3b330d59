"""Presets. Each returns a `Buffer`, and passes other keyword arguments on to it."""

from collections.abc import Callable
from typing import Any

from jax import Array

from jaxreplay._buffers.buffer import Buffer
from jaxreplay._common.pytrees import PyTree
from jaxreplay._parts.overflow import DropLowest, Reject, Reservoir
from jaxreplay._parts.samplers import Oldest, Prioritized, Softmax


def uniform(capacity: int, **options: Any) -> Buffer:
    """Returns a `Buffer` that samples the latest `capacity` items uniformly (Lin 1992).

    >>> buffer = jxr.uniform(4)
    >>> state = buffer.add(buffer.init(0), jnp.arange(10))
    >>> buffer.sample(state, jax.random.key(0), 2).probability.tolist()
    [0.25, 0.25]
    """
    return Buffer(capacity, **options)


def prioritized(
    capacity: int, alpha: float | Array = 0.6, epsilon: float | Array = 1e-6, **options: Any
) -> Buffer:
    """Returns a `Buffer` for prioritized experience replay (Schaul et al. 2016).

    P(i) is proportional to `(priority_i + epsilon) ** alpha`.

    >>> buffer = jxr.prioritized(4, alpha=0.5, epsilon=0)
    >>> state = buffer.add(buffer.init(0), jnp.arange(2), priority=[9, 16])
    >>> float(buffer.total_weight(state))
    7.0
    """
    return Buffer(capacity, **{"sampler": Prioritized(alpha, epsilon), **options})


def fifo(capacity: int, **options: Any) -> Buffer:
    """Returns a `Buffer` that is a queue: `pop` takes the oldest, and a full one drops its oldest.

    >>> buffer = jxr.fifo(3)
    >>> state = buffer.add(buffer.init(0), jnp.arange(5))
    >>> buffer.pop(state, None, 2)[1].data.tolist()
    [2, 3]
    """
    return Buffer(capacity, **{"sampler": Oldest(), **options})


def shuffle(capacity: int, **options: Any) -> Buffer:
    """Returns a shuffle `Buffer`: `pop` takes random items, and a full one refuses new rows.

    >>> buffer = jxr.shuffle(3)
    >>> state = buffer.add(buffer.init(0), jnp.arange(5))
    >>> sorted(buffer.pop(state, jax.random.key(0), 3)[1].data.tolist())
    [0, 1, 2]
    """
    return Buffer(capacity, **{"overflow": Reject(), **options})


def versioned(capacity: int, max_staleness: int | Array, **options: Any) -> Buffer:
    """Returns a FIFO `Buffer` that keeps only items with `version >= current - max_staleness`.

    >>> buffer = jxr.versioned(8, max_staleness=5)
    >>> state = buffer.set_version(buffer.init(0), 10)
    >>> buffer.offer(state, jnp.arange(2), version=[4, 5])[1].accepted.tolist()
    [False, True]
    """
    return Buffer(capacity, max_staleness=max_staleness, **{"sampler": Oldest(), **options})


def top_k(
    capacity: int, unique: bool | Callable[[PyTree], PyTree] = True, **options: Any
) -> Buffer:
    """Returns a `Buffer` of the distinct items with the highest priorities seen so far.

    This is the queue of Priority Queue Training (Abolafia et al. 2018). `sample` and `pop` are
    uniformly random; pass `by=Highest()` for priority order.

    >>> buffer = jxr.top_k(2)
    >>> state = buffer.add(buffer.init(0), jnp.array([7, 8, 8, 9]), priority=[-1, -3, 5, -2])
    >>> buffer.sample(state, None, 2, by=jxr.Highest()).data.tolist()
    [7, 9]
    """
    return Buffer(capacity, unique=unique, **{"overflow": DropLowest(), **options})


def roulette(capacity: int, temperature: float | Array | None = None, **options: Any) -> Buffer:
    """Returns a `Buffer` for roulette-wheel selection: P(i) is proportional to `priority_i`.

    With a `temperature`, it is proportional to `exp(priority_i / temperature)`. When the buffer is
    full, a row replaces the item of lowest priority if its own is higher.

    >>> buffer = jxr.roulette(4)
    >>> state = buffer.add(buffer.init(0), jnp.arange(2), priority=[0, 9])
    >>> buffer.sample(state, jax.random.key(0), 3).data.tolist()
    [1, 1, 1]
    """
    sampler = Prioritized(alpha=1, epsilon=0) if temperature is None else Softmax(temperature)
    return Buffer(capacity, **{"sampler": sampler, "overflow": DropLowest(), **options})


def reservoir(capacity: int, **options: Any) -> Buffer:
    """Returns a `Buffer` that keeps a uniform sample of all rows ever added (Vitter 1985).

    >>> buffer = jxr.reservoir(3)
    >>> state = buffer.add(buffer.init(0), jnp.arange(100), key=jax.random.key(0))
    >>> int(buffer.size(state))
    3
    """
    return Buffer(capacity, **{"overflow": Reservoir(), **options})
