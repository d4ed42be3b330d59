"""Two processes of two devices each, joined by `jax.distributed`. Run as a script, this is one."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from any_jax import use_cpu_devices
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import PartitionSpec as P
from quick import quick

import jaxreplay as jxr


def sharded(devices):
    mesh = jax.make_mesh((len(devices),), ("data",), devices=devices)
    return jxr.Sharded(jxr.prioritized(8, alpha=1, epsilon=0), mesh, "data")


def work(folder, resumed):
    """Process p adds 4p + 1 to 4p + 4, and then 10 more each; an item is its own priority."""
    buffer, me = sharded(jax.devices()), jax.process_index()

    @jax.jit
    def cycle(state, items):
        state = buffer.add(state, items, priority=items)
        batch = buffer.sample(state, jax.random.key(0), 20_000)
        return buffer.update_priorities(state, batch.ids, 2.0 * batch.data), batch

    def mine(first):
        rows = first + 4 * me + np.arange(4, dtype=np.int32)
        return jax.make_array_from_process_local_data(
            jax.NamedSharding(buffer.mesh, P("data")), rows
        )

    if resumed:
        state = jxr.load(folder / "shared", buffer, 0)
        assert jxr.fifo(2 + me).size(jxr.load(folder / f"own{me}", jxr.fifo(2 + me), 0)) == 0
    else:
        state, _ = cycle(buffer.init(0), mine(1))
        jxr.save(folder / "shared", buffer, state, extras={"step": 1})
        again = jxr.saving.from_arrays(jxr.saving.to_arrays(buffer, state), buffer, 0)
        assert buffer.total_weight(again) == 72
        wide, item = jxr.Sharded(jxr.uniform(7), buffer.mesh, "data"), np.ones(250)
        tiled = wide.add(wide.init(item), mine(1)[:, None] * item[None])
        jxr.save(folder / "tiled", wide, tiled)
        for back in (
            jxr.load(folder / "tiled", wide, item),
            jxr.saving.from_arrays(jxr.saving.to_arrays(wide, tiled), wide, item),
        ):
            assert jax.jit(lambda state: wide.contents(state).data.sum())(back) == 36 * 250
        jxr.save(folder / f"own{me}", jxr.fifo(2 + me), jxr.fifo(2 + me).init(0))
        with pytest.raises((FileExistsError, RuntimeError), match="not a jaxreplay checkpoint"):
            jxr.save(folder, buffer, state)  # Both hear of it, and neither waits for ever.
    _, batch = cycle(state, mine(11))
    assert len(batch.data.addressable_shards) == 2
    drawn = process_allgather(batch.data, tiled=True).tolist()
    (folder / f"drawn-{resumed}-{me}.json").write_text(json.dumps(drawn))


def launch(folder, resumed):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, __file__, address, folder, str(resumed)]
    children = [subprocess.Popen([*command, str(rank)]) for rank in (0, 1)]
    try:
        assert [child.wait(timeout=240) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compile")
def test_two_processes_add_sample_update_save_and_resume(tmp_path):
    from helpers import assert_distributed

    launch(tmp_path, resumed=0)
    launch(tmp_path, resumed=1)
    first, *others = (json.loads(file.read_text()) for file in tmp_path.glob("drawn-*"))
    assert others == [first] * 3
    assert_distributed(first, [0, *range(2, 17, 2), 0, 0, *range(11, 19)])

    here = sharded(jax.devices()[:2])
    stored = here.contents(jxr.load(tmp_path / "shared", here, 0)).trim()
    assert sorted(zip(stored.data, stored.priority, strict=True)) == [
        (i, 2 * i) for i in range(1, 9)
    ]


if __name__ == "__main__":
    address, folder, resumed, rank = sys.argv[1:]
    jax.config.update("jax_cpu_collectives_implementation", "gloo")  # Once it was no default.
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    use_cpu_devices(2)
    with quick():
        work(Path(folder), int(resumed))
