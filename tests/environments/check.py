"""Run by `make environments` in each of the pinned environments, from an installed copy.

`write FOLDER` runs the README's examples, reads Parquet, trains, and saves into a new folder.
`read FOLDER...` opens what all the environments wrote.
"""

import collections
import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pyarrow
import pyarrow.parquet

import jaxreplay as jxr

README = Path(__file__).parents[2] / "README.md"
Pose = collections.namedtuple("Pose", "y x")
BUFFERS = {
    "prioritized": jxr.prioritized(6, max_staleness=3),
    "roulette": jxr.roulette(6, temperature=2, unique=True),
    "trajectories": jxr.TrajectoryBuffer(9, view=jxr.NStep(2), sampler=jxr.Prioritized()),
    "sequences": jxr.SequenceBuffer(6, length=2, period=2),
}


def step(number):
    def obs(n):
        pose = Pose(np.uint8(n), np.asarray([n / 2], jax.numpy.bfloat16))
        return collections.OrderedDict(z=np.full(200, n, np.float32), a=[pose])

    return jxr.Step(obs(number), number, number / 4, obs(number + 1), number % 4 == 3, False)


def filled(buffer):
    replay = jxr.Stateful(buffer, step(0))
    for number in range(10):
        replay.add(step(number), priority=1.0 + number)
    return replay


def shown(buffer, state):
    leaves = jax.tree.leaves((buffer.contents(state), buffer.stats(state)))
    return [np.asarray(leaf).tolist() for leaf in leaves]


def command(*arguments):
    return subprocess.check_output(
        [sys.executable, "-m", "jaxreplay_agents", *arguments], text=True
    )


def write(folder):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", README.read_text(), re.DOTALL):
        exec(block, names)

    folder.mkdir(parents=True)
    log = {"obs": [[0.0, 1], [1, 2], [2, 3]], "action": [0, 1, 0], "reward": [1.0, 2, 4]}
    log["terminated"] = [False, False, True]
    pyarrow.parquet.write_table(pyarrow.table(log), folder / "log.parquet")
    jxr.datasets.load(folder / "log.parquet").save(folder / "minari")

    for name, buffer in BUFFERS.items():
        filled(buffer).save(folder / name, extras={"key": jax.random.key(7)})
    with jxr.Journal(folder / "journal") as journal:
        journal.append(BUFFERS["roulette"], filled(BUFFERS["roulette"]).state)

    command("train", "--out", str(folder / "run"))
    returns = json.loads((folder / "run" / "summary.json").read_text())["final_return"]
    print(f"JAX {jax.__version__}, NumPy {np.__version__}: train reaches {returns[0]}")
    assert returns == [500]


def read(*folders):
    expected = {name: shown(buffer, filled(buffer).state) for name, buffer in BUFFERS.items()}
    for folder in folders:
        for log in ("log.parquet", "minari"):
            assert jxr.datasets.load(folder / log).returns.tolist() == [7]
        for name, buffer in BUFFERS.items():
            assert shown(buffer, jxr.load(folder / name, buffer, step(0))) == expected[name]
            replay = jxr.Stateful(buffer, step(0))
            replay.load(folder / name)
            assert replay.sample(4).valid.all()
            key = jxr.saving.load_extras(folder / name, {"key": jax.random.key(0)})["key"]
            assert key == jax.random.key(7)
        with jxr.Journal(folder / "journal") as journal:
            restored = journal.restore(BUFFERS["roulette"], step(0))
        assert BUFFERS["roulette"].contents(restored).data.action.tolist() == [4, 5, 6, 7, 8, 9]
        assert "seed 0: 500" in command("evaluate", str(folder / "run"))
    print(f"JAX {jax.__version__} opens what {len(folders)} environments wrote")


if __name__ == "__main__":
    {"write": write, "read": read}[sys.argv[1]](*map(Path, sys.argv[2:]))
