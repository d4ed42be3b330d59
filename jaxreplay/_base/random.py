"""Cheap random numbers for sampling, with enough resolution for any capacity."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.cpu import chase
from jaxreplay._backend.indexing import iota, peek, put
from jaxreplay._backend.kernels import array_spec, run_kernel
from jaxreplay._backend.versions import is_plain_threefry
from jaxreplay._base.stats import Count


def scramble(word: Array) -> Array:
    """A bijection of uint32 in which every input bit affects every output bit.

    The constants are those of MurmurHash3's finalizer.
    """
    word = (word ^ (word >> 16)) * jnp.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * jnp.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def words(key: Array, choices: int, n: int) -> Array:
    """uint32[choices, n]: a word for each choice that each row of a batch makes.

    JAX draws two salts a choice, and a hash spreads them over the rows. Each word is a bijection
    of the second salt, so the words of one row are exactly as uniform and independent as JAX's
    own. Only independence between rows rests on the hash. On a CPU, JAX's own bits for every row
    and level of a tree would cost more than the descent.
    """
    return spread(salts(key, choices), n)


def salts(key: Array, choices: int) -> Array:
    """Returns the uint32[2, choices, 1] that `words` draws."""
    shape = (2, choices, 1)
    if not is_plain_threefry(key):
        return jax.random.bits(key, shape, jnp.uint32)

    def in_jax(key_data: Array) -> list[Array]:
        typed_key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        return [jax.random.bits(typed_key, shape, jnp.uint32)]

    results = [array_spec(shape, jnp.uint32)]
    return run_kernel("random_bits", in_jax, inputs=[jax.random.key_data(key)], results=results)[0]


def spread(salts: Array, n: int) -> Array:
    """Returns the `words` that come of these salts."""
    first, second = salts
    return scramble(scramble(jnp.arange(n, dtype=jnp.uint32)[None] + first) ^ second)


def numbered_words(key: Array, choices: int, number: Count) -> Array:
    """Returns `words` for rows with 64-bit numbers. A row's depend on its number and the key."""
    first, second = salts(key, choices)
    mixed = scramble(number.low[None] + first) + number.high[None]
    return scramble(scramble(mixed) ^ second)


def fractions(bits: Array) -> Array:
    """Words as float32, uniform in (0, 1). Times any positive float32, each is less than that."""
    half = (bits >> 1).astype(jnp.int32)  # CPUs convert signed integers faster.
    return jnp.minimum((half.astype(jnp.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)


def integers(key: Array, n: int, stop: Array) -> Array:
    """int32[n], uniform below `stop`.

    This scales 64 bits. `jax.random.randint` reduces 32 once `stop` passes 2^16, which favours
    some of 10^8 items by 2%.
    """
    high, low = words(key, 2, n)
    return scaled(high, low, stop)


def scaled(high: Array, low: Array, stop: Array) -> Array:
    """Returns int32[n], uniform below `stop`, from two random words for each row."""
    span = jnp.broadcast_to(stop, high.shape).astype(jnp.uint32)
    rest = high * span
    carry = rest + _high_product(low, span) < rest
    return (_high_product(high, span) + carry.astype(jnp.uint32)).astype(jnp.int32)


def geometric(key: Array, ratio: Array | float, stop: Array) -> Array:
    """int32[]: k < `stop`, with probability proportional to `ratio ** k`. `ratio` is 0 to 1."""
    luck, rate = fractions(words(key, 1, 1))[0, 0], jnp.log(jnp.float32(ratio))
    k = jnp.where(rate < 0, jnp.log1p(luck * jnp.expm1(rate * stop)) / rate, luck * stop)
    return jnp.clip(k.astype(jnp.int32), 0, stop - 1)


def _high_product(a: Array, b: Array) -> Array:
    """The high word of a 64-bit product. In JAX 0.10, `lax.mulhi` fails on several devices."""
    (a1, a0), (b1, b0) = ((word >> 16, word & 0xFFFF) for word in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + (a0 * b1 + (middle & 0xFFFF) >> 16)


def distinct_integers(key: Array, n: int, stop: Array) -> Array:
    """int32[n]: the start of a shuffle of `range(stop)`, at a cost that depends on `n` alone.

    Rows from `stop` on are arbitrary. In a Fisher-Yates shuffle, step i takes the card at a random
    place >= i, and moves the card at place i there. Here all steps are traced at once.
    """
    step = iota(n)
    place = step + integers(key, n, jnp.maximum(stop - step, 1))

    # The card that step i moves is the one that the last earlier step put at place i, if any did.
    target = jnp.where(place > step, place, n)
    last = jnp.full(n, -1, jnp.int32).at[target].max(step, mode="drop")
    moved = jnp.where(last < 0, step, last)
    moved = chase(moved, n)

    # A step takes its place's own card, unless an earlier step chose that place too.
    place, step = lax.sort((place, step), num_keys=2)
    again = (place == jnp.roll(place, 1)).at[0].set(False)
    return put(place, step, jnp.where(again, peek(moved, jnp.roll(step, 1)), place), unique=True)
