"""The random keys of a `Stateful`. They stay on the host, where no failed draw can spoil them."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._backend.jit import compiled

KeyImpl = Any  # A kind of key, as `jax.random.key_impl` gives it.

_SPLIT_AT_ONCE = 256


class Keys:
    """A chain of keys, in which each draw runs `key, draw_key = split(key)`.

    Attributes:
        key: The key from which the next draw splits its own.
        seed_key: The key that the chain began with. Adds go by this one, so that it does not matter
            when they are carried out.
        impl: The kind of key, which JAX would otherwise choose anew in each thread.
        position: How many draws have spent their keys.
    """

    def __init__(self, key: np.ndarray, seed_key: np.ndarray, impl: KeyImpl) -> None:
        self.key = key
        self.seed_key = seed_key
        self.impl = impl
        self.position = 0
        # For each of the next draws, the key that it leaves and its own.
        self._splits: collections.deque[tuple[np.ndarray, np.ndarray]] = collections.deque()

    @classmethod
    def of(cls, seed: int) -> "Keys":
        key = jax.random.key(seed)
        words = np.asarray(jax.random.key_data(key))
        return cls(words, words, jax.random.key_impl(key))

    def draw_key(self, ahead: int = 0) -> np.ndarray:
        """Returns the key of the next draw, or of the one so many after it."""
        while len(self._splits) <= ahead:
            last = self._splits[-1][0] if self._splits else self.key
            keys, draw_keys = jax.device_get(_split_repeatedly(last, impl=self.impl))
            self._splits.extend(zip(keys, draw_keys, strict=True))
        return self._splits[ahead][1]

    def advance(self) -> None:
        """Spends the key that `draw_key` gave for the next draw."""
        self.key, _ = self._splits.popleft()
        self.position += 1


@compiled("impl")
def _split_repeatedly(words: np.ndarray, *, impl: KeyImpl) -> tuple[Array, Array]:
    def split(words: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        pair = jax.random.split(jax.random.wrap_key_data(words, impl=impl))
        key, draw_key = jax.random.key_data(pair)
        return key, (key, draw_key)

    _, keys = lax.scan(split, jnp.asarray(words), length=_SPLIT_AT_ONCE)
    return keys
