"""The step rings lay out steps and observations as in cases worked by hand."""

import jax
import jax.numpy as jnp
import pytest

from jaxreplay._index.env_rings import WindowSpec
from jaxreplay._index.step_rings import NewSteps, StepRings

pytestmark = pytest.mark.usefixtures("quick_compile")

NO_SLOT = 6
TWO_FRAMES_AND_TWO_STEPS = WindowSpec(before=1, after=1)


@jax.jit
def _append(rings, steps):
    return rings.append(rings.read_ends(len(steps.offered)), steps)


def append(rings, *kinds):
    """Appends steps to one environment. Each is "on", "ends", "jumps", "refused" or "masked"."""

    def flags(*true_for):
        return jnp.array([[kind in true_for] for kind in kinds])

    steps = NewSteps(
        offered=~flags("masked"),
        accepted=~flags("masked", "refused"),
        continues=~flags("jumps"),
        terminated=flags("ends"),
        truncated=flags(),
    )
    return _append(rings, steps)


def stored(rings, field):
    info = rings.read(rings.slots_by_age()[: int(rings.size), 0])
    return getattr(info, field).tolist()


def drawable(rings):
    return rings.is_drawable(rings.slots_by_age())[: int(rings.size), 0].tolist()


def test_the_rings_follow_the_worked_example():
    rings = StepRings.empty(6, 1, TWO_FRAMES_AND_TWO_STEPS)
    rings, appended = append(rings, "on", "ends", "on")  # These are a, b and d.
    assert appended.step_slot.ravel().tolist() == [0, 1, 2]
    assert appended.obs_slot.ravel().tolist() == [0, NO_SLOT, 3]
    assert appended.next_obs_slot.ravel().tolist() == [1, 2, 4]
    assert stored(rings, "obs_index") == [0, 1, 3]
    assert stored(rings, "episode_step") == [0, 1, 0]
    assert drawable(rings) == [True, True, False]  # d is incomplete.

    rings, appended = append(rings, "on")
    assert (appended.obs_slot.item(), appended.next_obs_slot.item()) == (NO_SLOT, 5)
    assert appended.num_gone.item() == 0

    rings, appended = append(rings, "on")
    assert appended.next_obs_slot.item() == 0
    assert appended.num_gone.item() == 1  # a has left, although only five steps were added.
    assert stored(rings, "episode_step") == [1, 0, 1, 2]
    assert drawable(rings) == [False, True, True, False]  # b is missing its history.


@pytest.mark.parametrize(
    ("kinds", "truncated", "first"),
    [
        (["jumps", "on"], [True, False, False], [True, True, False]),
        (["refused", "on"], [True, False], [True, True]),
        (["masked", "on"], [False, False], [True, False]),
        (["on", "refused"], [False, True], [True, False]),
    ],
)
def test_a_jump_or_a_refused_step_cuts_the_open_episode_and_a_masked_one_does_not(
    kinds, truncated, first
):
    rings, _ = append(StepRings.empty(6, 1, WindowSpec()), "on")
    rings, appended = append(rings, *kinds)
    assert stored(rings, "truncated") == truncated
    assert stored(rings, "first") == first
    assert appended.num_cuts == sum(truncated)


def test_revisions_list_the_old_steps_that_were_completed_or_lost_their_history():
    rings = StepRings.empty(6, 1, TWO_FRAMES_AND_TWO_STEPS)
    rings, _ = append(rings, "on", "ends", "on")
    rings, _ = append(rings, "on")
    rings, appended = append(rings, "on")
    revisions = rings.revisions(appended)
    slot, is_drawable = revisions.look_up(jnp.arange(3))
    assert revisions.total == 2
    assert slot.tolist() == [1, 3, NO_SLOT]  # These are b, and the step after d.
    assert is_drawable[:2].tolist() == [False, True]
