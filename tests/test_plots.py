"""The plots show the numbers of cases worked by hand."""

import runpy
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxreplay as jxr
from jaxreplay import plots

pytestmark = pytest.mark.usefixtures("quick_compile")

PLOTS = [plots.priorities, plots.ages, plots.fill]
BUFFER = jxr.prioritized(4)


def bars(plot, buffer, state, **style):
    """The height of each bar that has any, by its middle."""
    ax = Figure().add_subplot()
    assert plot(buffer, state, ax=ax, **style) is ax
    middles = [round(bar.get_center()[0], 6) for bar in ax.patches]
    return {
        x: bar.get_height() for x, bar in zip(middles, ax.patches, strict=True) if bar.get_height()
    }


def priorities(buffer, state):
    return bars(plots.priorities, buffer, state, bins=np.arange(11) - 0.5)


def capacity_line(buffer, state):
    [line] = plots.fill(buffer, state, ax=Figure().add_subplot()).lines
    return line.get_ydata()[0]


def six_added(priority):
    return BUFFER.add(BUFFER.init(0), np.arange(6), priority=np.broadcast_to(priority, 6))


def test_items_that_left_are_not_plotted_and_still_count_towards_age():
    state = BUFFER.evict(six_added([9.0, 9, 0, 3, 7, 3]), lambda item: item == 4)
    assert priorities(BUFFER, state) == {0: 1, 3: 2}
    assert bars(plots.ages, BUFFER, state) == {0: 1, 2: 1, 3: 1}
    assert bars(plots.fill, BUFFER, state) == {0: 3}
    assert capacity_line(BUFFER, state) == 4


@pytest.mark.parametrize("priority", [[0.0, 0, 1, 2, 3, 900], 0.0, 1e30])
def test_default_bins_hold_every_priority(priority):
    assert sum(bars(plots.priorities, BUFFER, six_added(priority)).values()) == 4


def test_evenly_spread_ages_give_bars_of_one_height():
    buffer = jxr.uniform(99)
    state = buffer.add(buffer.init(0), np.arange(99))
    assert bars(plots.ages, buffer, state) == dict.fromkeys(range(1, 99, 3), 3)
    assert bars(plots.ages, buffer, state, bins=[0, 10, 100]) == {5: 10, 55: 89}


def test_sequences_show_their_records_and_groups_count_as_one_item():
    records, groups = jxr.SequenceBuffer(8, length=3), jxr.Grouped(BUFFER, 2, max_open=2)
    state = records.add(records.init(0), np.arange(3)[:, None], priority=[[5.0], [2], [5]])
    assert priorities(records, state) == {2: 1, 5: 2}
    state = groups.add(groups.init(0), np.arange(3), group=[7, 8, 7], priority=[1.0, 9, 4])
    assert (priorities(groups, state), bars(plots.fill, groups, state)) == ({4: 1}, {0: 1})


def test_trajectories_show_every_stored_step_even_if_it_cannot_be_drawn_yet():
    buffer = jxr.TrajectoryBuffer(8, view=jxr.NStep(3))
    time, no = np.arange(3)[:, None], np.zeros((3, 1), bool)
    steps = jxr.Step(time, time, time, time + 1, no, no)
    state = buffer.init(jxr.Step(0, 0, 0.0, 0, False, False))
    state = buffer.add(state, steps, priority=[[5.0], [2], [5]])
    assert priorities(buffer, state) == {2: 1, 5: 2}
    assert bars(plots.ages, buffer, state) == {0: 1, 1: 1, 2: 1}
    assert bars(plots.fill, buffer, state) == {0: 3}


@pytest.mark.parametrize("kind", ["bucket", "shard"])
def test_each_bucket_or_shard_has_its_own_bar_and_its_own_ages(kind):
    if kind == "bucket":
        buffer, where = jxr.Bucketed(jxr.uniform(4), 2), {"bucket": [0, 0, 0, 1, 1, 1]}
    else:
        mesh = jax.make_mesh((2,), ("data",))
        buffer, where = jxr.Sharded(jxr.uniform(4), mesh, "data"), {}
    mask, priority = np.arange(6) < 4, [1.0, 2, 2, 6, 9, 9]
    state = buffer.add(buffer.init(0), np.arange(6), mask=mask, priority=priority, **where)
    assert priorities(buffer, state) == {1: 1, 2: 2, 6: 1}
    assert bars(plots.ages, buffer, state) == {0: 2, 1: 1, 2: 1}
    assert bars(plots.fill, buffer, state) == {0: 3, 1: 1}
    assert capacity_line(buffer, state) == 4


@pytest.mark.parametrize("plot", PLOTS)
def test_empty_state_gives_empty_axes_on_a_new_figure(plot):
    plt.switch_backend("agg")
    ax = plot(BUFFER, BUFFER.init(0))
    assert plt.fignum_exists(ax.figure.number)
    plt.close(ax.figure)
    assert not any(bar.get_height() for bar in ax.patches)
    assert ax.get_ylim()[0] == 0


def test_a_plot_names_a_wrong_buffer_or_state():
    with pytest.raises(ValueError, match=r"For a Stateful, pass \.buffer and \.state"):
        plots.fill(jxr.Stateful(BUFFER, 0), BUFFER.init(0))
    with pytest.raises(ValueError, match="capacity 4"):
        plots.ages(jxr.prioritized(5), BUFFER.init(0))


def test_importing_the_plots_does_not_import_matplotlib(monkeypatch):
    for name in [name for name in sys.modules if name.split(".")[0] == "matplotlib"]:
        monkeypatch.setitem(sys.modules, name, None)  # Importing it now raises.
    assert "fill" in runpy.run_path(plots.__file__)
