"""Run by `builds`: prints a digest of the state and the batches after some prioritized cycles."""

import hashlib

import jax
import numpy as np

import jaxreplay as jxr

buffer = jxr.prioritized(5000)


def step(state, key):
    state = buffer.add(state, jax.random.normal(key, (100, 3)))
    batch = buffer.sample(state, key, 50)
    return buffer.update_priorities(state, batch.ids, abs(batch.data[:, 0])), batch


results = jax.lax.scan(step, buffer.init(np.zeros(3)), jax.random.split(jax.random.key(0), 80))
assert results[1].valid.all()
print(hashlib.sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(results))).hexdigest())
