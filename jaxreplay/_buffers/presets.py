"""Named buffers. Each passes further keywords on to `Buffer`, where they override its own."""

from typing import Any

from jax import Array

from jaxreplay._buffers.buffer import Buffer
from jaxreplay._parts.overflow import DropLowest, Reject, Reservoir
from jaxreplay._parts.samplers import Oldest, Prioritized, Softmax


def uniform(capacity: int, **options: Any) -> Buffer:
    """Classic replay (Lin 1992): the latest `capacity` items, all equally likely.

    >>> buffer = jxr.uniform(4)
    >>> state = buffer.add(buffer.init(0), jnp.arange(10))
    >>> buffer.sample(state, jax.random.key(0), 2).probability.tolist()
    [0.25, 0.25]
    """
    return Buffer(capacity, **options)


def prioritized(
    capacity: int, alpha: float | Array = 0.6, epsilon: float | Array = 1e-6, **options: Any
) -> Buffer:
    """Prioritized replay (Schaul et al. 2016): P(i) is in proportion to (p_i + epsilon) ** alpha.

    >>> buffer = jxr.prioritized(4, alpha=0.5, epsilon=0)
    >>> state = buffer.add(buffer.init(0), jnp.arange(2), priority=[9, 16])
    >>> float(buffer.total_weight(state))
    7.0
    """
    return Buffer(capacity, **{"sampler": Prioritized(alpha, epsilon), **options})


def fifo(capacity: int, **options: Any) -> Buffer:
    """A bounded queue: `pop` gives the oldest first, and a full queue drops its oldest.

    >>> buffer = jxr.fifo(3)
    >>> state = buffer.add(buffer.init(0), jnp.arange(5))
    >>> buffer.pop(state, None, 2)[1].data.tolist()
    [2, 3]
    """
    return Buffer(capacity, **{"sampler": Oldest(), **options})


def shuffle(capacity: int, **options: Any) -> Buffer:
    """A pool: `pop` gives random items, each once, and a full pool refuses new rows.

    >>> buffer = jxr.shuffle(3)
    >>> state = buffer.add(buffer.init(0), jnp.arange(5))
    >>> sorted(buffer.pop(state, jax.random.key(0), 3)[1].data.tolist())
    [0, 1, 2]
    """
    return Buffer(capacity, **{"overflow": Reject(), **options})


def versioned(capacity: int, max_staleness: int | Array, **options: Any) -> Buffer:
    """A queue that keeps only items with `version >= current - max_staleness`.

    >>> buffer = jxr.versioned(8, max_staleness=5)
    >>> state = buffer.set_version(buffer.init(0), 10)
    >>> buffer.offer(state, jnp.arange(2), version=[4, 5])[1].accepted.tolist()
    [False, True]
    """
    return Buffer(capacity, max_staleness=max_staleness, **{"sampler": Oldest(), **options})


def top_k(capacity: int, unique: Any = True, **options: Any) -> Buffer:
    """The best distinct items seen, as in Priority Queue Training (Abolafia et al. 2018).

    Draws are uniform, and so is a plain `pop`. `by=Highest()` goes in order.

    >>> buffer = jxr.top_k(2)
    >>> state = buffer.add(buffer.init(0), jnp.array([7, 8, 8, 9]), priority=[-1, -3, 5, -2])
    >>> buffer.sample(state, None, 2, by=jxr.Highest()).data.tolist()
    [7, 9]
    """
    return Buffer(capacity, unique=unique, **{"overflow": DropLowest(), **options})


def roulette(capacity: int, temperature: float | Array | None = None, **options: Any) -> Buffer:
    """A wheel: P(i) is in proportion to p_i, or to exp(p_i / temperature) if that is given.

    A full wheel drops its lowest item for a higher one.

    >>> buffer = jxr.roulette(4)
    >>> state = buffer.add(buffer.init(0), jnp.arange(2), priority=[0, 9])
    >>> buffer.sample(state, jax.random.key(0), 3).data.tolist()
    [1, 1, 1]
    """
    sampler = Prioritized(alpha=1, epsilon=0) if temperature is None else Softmax(temperature)
    return Buffer(capacity, **{"sampler": sampler, "overflow": DropLowest(), **options})


def reservoir(capacity: int, **options: Any) -> Buffer:
    """A fair sample of a stream (Vitter 1985): of k rows, each is kept with chance capacity / k.

    >>> buffer = jxr.reservoir(3)
    >>> state = buffer.add(buffer.init(0), jnp.arange(100), key=jax.random.key(0))
    >>> int(buffer.size(state))
    3
    """
    return Buffer(capacity, **{"overflow": Reservoir(), **options})
