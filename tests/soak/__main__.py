"""Runs the soak, and prints its figures. It stops with an error at the first fault."""

import argparse
import os
import tempfile
import time
from pathlib import Path

parser = argparse.ArgumentParser("soak", description=__doc__)
parser.add_argument("--draws", type=float, default=1e9)
parser.add_argument("--kills", type=int, default=1000)
parser.add_argument("--interrupts", type=int, default=100_000)
parser.add_argument("--server-kills", type=int, default=200)
parser.add_argument("--cuts", type=int, default=1000)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
if not __debug__:
    parser.error("The checks are assertions, so run Python without -O.")

# Before JAX is imported, and in the environment, so that child processes have them too.
os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "2",
    "JAX_COMPILATION_CACHE_DIR": str(Path(__file__).resolve().parents[2] / ".cache" / "soak"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    "OPENBLAS_NUM_THREADS": "1",
}


def main():
    import jax

    from soak import draws, interrupts, kills, service

    print(f"JAX {jax.__version__}, seed {options.seed}\n")
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        if options.draws:
            draws.run(options.draws, options.seed, Path(folder))
        if options.kills:
            kills.run(options.kills, options.seed, Path(folder))
        if options.interrupts:
            interrupts.run(options.interrupts, options.seed, Path(folder))
        if options.cuts:
            service.run(options.server_kills, options.cuts, options.seed, Path(folder))
    print(f"It took {(time.monotonic() - start) / 60:.1f} minutes.")


main()
