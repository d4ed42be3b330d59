"""A run that is stopped and resumed ends as an unbroken one does; and `jaxreplay inspect`."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from any_jax import since
from commands import before_chunk, metrics_of

import jaxreplay as jxr
from jaxreplay_agents._training import driver
from jaxreplay_agents.cli import main

pytestmark = pytest.mark.usefixtures("quick_compile", "in_scratch_folder")

CHILD = """
import sys, quick
from jaxreplay_agents.cli import main
with quick.quick():
    main(sys.argv[1:])
"""


def outcome(folder):
    """The policy, the curve, and the last parameters, which need not be the policy's."""
    with np.load(Path(folder, "policy.npz")) as policy:
        kept = {name: array.tobytes() for name, array in policy.items()}
    manifest = json.loads(Path(folder, "checkpoint", "jaxreplay-checkpoint.json").read_text())
    saved = {name: facts for name, facts in manifest["files"].items() if "/c" in name}
    return kept, Path(folder, "metrics.csv").read_text(), saved


def inspected(capsys, *args):
    capsys.readouterr()
    assert main(["inspect", *map(str, args)]) == 0
    return capsys.readouterr()


@pytest.mark.slow
def test_offline_killed_and_resumed_ends_as_an_unbroken_run(capsys, write_log):
    command = ["offline", str(write_log()), "--steps", "400", "--resume"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    arguments = [sys.executable, "-c", CHILD, *command, "--checkpoint-every", "0"]
    with subprocess.Popen(arguments, env=environment) as child:
        try:
            while not Path("runs/log-offline/checkpoint/jaxreplay-checkpoint.json").exists():
                assert child.poll() is None
                time.sleep(0.01)
            time.sleep(0.2)
        finally:
            child.kill()
    assert not Path("runs/log-offline/policy.npz").exists()
    assert main(command) == 0
    assert "Resuming the run in runs/log-offline" in capsys.readouterr().out
    assert main([*command, "--out", "unbroken"]) == 0
    assert "no checkpoint in unbroken yet" in capsys.readouterr().out
    assert outcome("runs/log-offline") == outcome("unbroken")

    assert main(command) == 0  # A finished run stays as it is.
    assert outcome("runs/log-offline") == outcome("unbroken")
    write_log(rewards=[2] * 6)
    assert main(command) == 2
    assert "had a log with checksum" in capsys.readouterr().err


@pytest.mark.slow
def test_train_on_two_devices_resumes_between_two_points(capsys, monkeypatch):
    line = "train --seeds 2 --steps 1280 --replay prioritized --n-step 3 --devices 2"
    command = line.split()
    monkeypatch.setattr(driver, "_LONGEST_CHUNK", 2)
    assert main([*command, "--out", "unbroken"]) == 0
    before_chunk(monkeypatch, 35)
    assert main([*command, "--out", "out"]) == 130
    for flags, message in [
        ([], "holds an unfinished run. Pass --resume"),
        (["--resume", "--steps", "640"], "had --steps 1280, and this one has 640"),
    ]:
        assert main([*command, "--out", "out", *flags]) == 2
        assert message in capsys.readouterr().err
    assert main([*command, "--out", "out", "--resume"]) == 0
    assert outcome("out") == outcome("unbroken")

    (buffer,) = json.loads(inspected(capsys, "out", "--json").out)["buffers"]
    assert (buffer["stack"], buffer["settings"]["num_shards"]) == ([2], 2)
    assert buffer["counts"]["added"] == 2 * 1280


@pytest.mark.slow
@since(0, 5)  # The recorded return is for its random numbers.
def test_a_run_that_the_first_release_left_unfinished_evaluates_and_resumes(capsys):
    shutil.unpack_archive(Path(__file__).parent.parent / "formats" / "run_from_0.1.0.zip", "out")
    curve = metrics_of("out")
    (score,) = json.loads(Path("out/summary.json").read_text())["final_return"]
    assert main(["evaluate", "out"]) == 0
    assert f"seed 0: {score:.2f}" in capsys.readouterr().out

    command = ["train", "--steps", "320", "--replay", "prioritized", "--out", "out", "--resume"]
    assert main(command) == 0
    assert "Resuming the run in out, 10% done" in capsys.readouterr().out
    for before, after in zip(curve, metrics_of("out")[:2], strict=True):
        assert after.items() >= before.items()
    (buffer,) = json.loads(inspected(capsys, "out", "--json").out)["buffers"]
    assert buffer["counts"]["added"] == 320


def test_inspect_describes_checkpoints_journals_and_logs(capsys, write_log):
    buffer, example = jxr.fifo(2000), {"obs": np.zeros(3), "reward": 0.0}
    state = buffer.add(buffer.init(example), {"obs": np.ones((2500, 3)), "reward": np.ones(2500)})
    jxr.save("saved", buffer, state)
    with jxr.Journal("journal") as journal:
        journal.append(buffer, state)
    with open("journal", "ab") as file:
        file.write(b"JX")
    for path in ("saved", "journal"):
        out, err = inspected(capsys, path)
        lines = {" ".join(line.split()) for line in out.splitlines()}
        assert {"obs float32[3]", "size 2,000", "added 2,500", "displaced 500"} <= lines
        assert ("was torn" in err) == (path == "journal")
    facts = json.loads(inspected(capsys, write_log(rewards=[2] * 6), "--json").out)
    assert (facts["steps"], facts["episodes"] * facts["mean_return"]) == (6, 12)


@pytest.mark.parametrize("name", ["journal", "log.h5", "drive.yml"])
def test_inspect_says_that_an_empty_file_is_empty(capsys, name):
    Path(name).touch()
    assert main(["inspect", name]) == 2
    assert capsys.readouterr() == ("", f"jaxreplay: error: {name} is empty.\n")
