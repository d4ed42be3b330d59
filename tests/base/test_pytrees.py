"""JAX picks a compiled program by the structure of its arguments, so unlike things must differ."""

import itertools

import jax

import jaxreplay as jxr
import jaxreplay_agents as agents


def alike(*things):
    pairs = itertools.combinations(things, 2)
    return [(a, b) for a, b in pairs if jax.tree.structure(a) == jax.tree.structure(b)]


def test_no_two_parts_have_equal_structures():
    samplers = [jxr.Uniform(), jxr.Oldest(), jxr.Newest(), jxr.Highest(), jxr.Lowest()]
    samplers += [jxr.LeastUsed(), jxr.Prioritized(), jxr.Softmax(1.0)]
    rules = [jxr.DropOldest(), jxr.Reject(), jxr.DropLowest(), jxr.Reservoir()]
    assert not alike(*samplers, *rules)
    assert not alike(*(jxr.Buffer(4, sampler=s, overflow=o) for s in samplers for o in rules))


def test_two_agents_on_one_network_have_different_structures():
    actor = agents.Actor(low=(-1.0,), high=(1.0,))
    assert not alike(agents.IQL(actor), agents.TD3BC(actor), agents.BC(actor))
