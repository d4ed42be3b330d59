"""`--keep-last-row` and `--image-size`, in the commands that train."""

from pathlib import Path

import numpy as np
import pytest
from commands import TINY, column, said, summary_of

from jaxreplay_agents import load_policy

pytestmark = pytest.mark.usefixtures("quick_compile", "in_scratch_folder")


@pytest.mark.parametrize(
    "command",
    [
        "offline log.h5",
        "offline log.h5 --agent dqn",
        "train --offline-data log.h5",
        "train",
    ],
)
def test_only_imitation_trains_with_the_last_row(capsys, write_log, command):
    write_log()
    (line,) = said(capsys, f"{command} --keep-last-row", 2).splitlines()
    assert "--keep-last-row makes up a next observation, which dqn would learn from" in line
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_resumed_run_keeps_the_last_rows_and_the_image_size_that_it_began_with(capsys):
    frames = np.random.default_rng(0).integers(0, 256, (8, 40, 40, 3), np.uint8)
    # The log has no rewards, so its agent is bc.
    np.savez("log.npz", observations=frames, actions=np.arange(8) % 2, timeouts=[0, 0, 0, 1] * 2)
    flags = "--keep-last-row --image-size 6 8 --set horizon=2 --set holdout=0"
    said(capsys, f"offline log.npz {flags} {TINY} --steps 4 --out out")

    message = said(capsys, "offline --out out --resume --image-size 8 8", 2)
    assert "the run had --image-size [6, 8], and this one has [8, 8]" in message
    said(capsys, "offline --out out --resume --steps 8")
    assert summary_of("out")["steps"] == 8
    assert column("out", "buffer_size")[-1] == 8
    assert load_policy("out").obs_shape == (6, 8, 3)


def test_bc_leaves_out_the_last_row_unless_asked_and_names_the_flag(capsys, write_log):
    write_log()
    out = said(capsys, f"offline log.h5 --agent bc --steps 1 {TINY} --set holdout=0 --out out")
    assert "pass --keep-last-row" in out
    assert column("out", "buffer_size") == [5]  # All but the truncated episode's last row.
    message = said(capsys, "offline --out out --resume --keep-last-row", 2)
    assert "the run had --keep-last-row False, and this one has True" in message
