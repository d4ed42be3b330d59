"""Cheap random numbers for sampling, with enough resolution for any capacity."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._backend.cpu import pointer_jump
from jaxreplay._backend.indexing import NO_INDEX, gather_clip, iota, scatter_drop
from jaxreplay._backend.kernels import array_spec, run_kernel
from jaxreplay._backend.versions import is_plain_threefry
from jaxreplay._base.count import Count


def scramble(word: Array) -> Array:
    """Returns a bijection of uint32 words, in which every input bit affects every output bit.

    The constants are those of MurmurHash3's finalizer.
    """
    word = (word ^ (word >> 16)) * jnp.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * jnp.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def words(key: Array, choices: int, n: int) -> Array:
    """Returns uint32[choices, n]: a random word for each choice that each of n rows makes.

    JAX draws two salts a choice, and a hash spreads them over the rows. Each word is a bijection
    of the second salt, so the words of one row are exactly as uniform and independent as JAX's
    own. Only independence between rows rests on the hash. On a CPU, JAX's own bits for every row
    and level of a tree would cost more than the descent.
    """
    return words_from_salts(salts(key, choices), n)


def salts(key: Array, choices: int) -> Array:
    """Returns the uint32[2, choices, 1] that `words` draws from JAX."""
    shape = (2, choices, 1)
    if not is_plain_threefry(key):
        return jax.random.bits(key, shape, jnp.uint32)

    def in_jax(key_data: Array) -> list[Array]:
        typed_key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        return [jax.random.bits(typed_key, shape, jnp.uint32)]

    inputs = [jax.random.key_data(key)]
    [bits] = run_kernel(
        "random_bits", in_jax, inputs=inputs, results=[array_spec(shape, jnp.uint32)]
    )
    return bits


def words_from_salts(salts: Array, n: int) -> Array:
    """Returns the `words` that these salts give n rows."""
    first_salt, second_salt = salts
    row = jnp.arange(n, dtype=jnp.uint32)[None]
    return scramble(scramble(row + first_salt) ^ second_salt)


def numbered_words(key: Array, choices: int, number: Count) -> Array:
    """Returns `words` for rows with 64-bit numbers. They depend only on the number and the key."""
    first_salt, second_salt = salts(key, choices)
    hashed_number = scramble(number.low[None] + first_salt) + number.high[None]
    return scramble(scramble(hashed_number) ^ second_salt)


def fractions(bits: Array) -> Array:
    """Returns words as float32, uniform in (0, 1). Times any positive float32, each gives less."""
    high_31_bits = (bits >> 1).astype(jnp.int32)  # CPUs convert signed integers faster.
    fraction = (high_31_bits.astype(jnp.float32) + 0.5) * 2.0**-31
    return jnp.minimum(fraction, 1 - 2.0**-24)


def integers(key: Array, n: int, stop: Array) -> Array:
    """Returns int32[n], uniform from 0 to `stop - 1`.

    This scales 64 bits. `jax.random.randint` reduces 32 once `stop` passes 2^16, which favours
    some of 10^8 items by 2%.
    """
    high, low = words(key, 2, n)
    return integers_from_words(high, low, stop)


def integers_from_words(high: Array, low: Array, stop: Array) -> Array:
    """Returns int32[n]: `stop` times the 64-bit fraction that two words make, rounded down."""
    stop = jnp.broadcast_to(stop, high.shape).astype(jnp.uint32)
    middle_word = high * stop
    carry = middle_word + _high_product(low, stop) < middle_word
    top_word = _high_product(high, stop) + carry.astype(jnp.uint32)
    return top_word.astype(jnp.int32)


def geometric(key: Array, ratio: Array | float, stop: Array) -> Array:
    """Returns one int32 k below `stop`, with probability proportional to `ratio ** k`.

    `ratio` is from 0 to 1. This inverts the distribution function.
    """
    fraction = fractions(words(key, 1, 1))[0, 0]
    log_ratio = jnp.log(jnp.float32(ratio))
    is_decaying = log_ratio < 0
    if_decaying = jnp.log1p(fraction * jnp.expm1(log_ratio * stop)) / log_ratio
    k = jnp.where(is_decaying, if_decaying, fraction * stop)
    return jnp.clip(k.astype(jnp.int32), 0, stop - 1)


def distinct_integers(key: Array, n: int, stop: Array) -> Array:
    """Returns int32[n]: the start of a shuffle of `range(stop)`, at a cost that depends on n alone.

    Rows from `stop` on are arbitrary. In a Fisher-Yates shuffle, step i takes the value at a random
    position >= i, and moves the value at position i there. Here all steps are traced at once.
    """
    step = iota(n)
    position = step + integers(key, n, jnp.maximum(stop - step, 1))

    # The value that step i moves is the one that the last earlier step put at i, if any did.
    moves_to = jnp.where(position > step, position, n)
    last_writer = jnp.full(n, NO_INDEX, jnp.int32).at[moves_to].max(step, mode="drop")
    moved_value = pointer_jump(jnp.where(last_writer < 0, step, last_writer), n)

    # A step takes its position's first value, unless an earlier step chose that position too.
    position, step = lax.sort((position, step), num_keys=2)
    was_chosen_before = (position == jnp.roll(position, 1)).at[0].set(False)
    left_by_previous = gather_clip(moved_value, jnp.roll(step, 1))
    value = jnp.where(was_chosen_before, left_by_previous, position)
    return scatter_drop(position, step, value, unique=True)


def _high_product(a: Array, b: Array) -> Array:
    """Returns the high word of `a * b`. In JAX 0.10, `lax.mulhi` fails on several devices."""
    a_high, a_low = a >> 16, a & 0xFFFF
    b_high, b_low = b >> 16, b & 0xFFFF
    middle = a_high * b_low + (a_low * b_low >> 16)
    high = a_high * b_high + (middle >> 16)
    other_middle = a_low * b_high + (middle & 0xFFFF)
    return high + (other_middle >> 16)
