"""robomimic's HDF5 files, which have a group `data/demo_<i>` for each episode."""

from typing import Any

from jaxreplay.datasets import _columns
from jaxreplay.datasets._episodes import Episodes, split
from jaxreplay.datasets._fields import nest
from jaxreplay.datasets._files.hdf5 import Hdf5
from jaxreplay.datasets._formats import named
from jaxreplay.datasets._reading import Parts, Reading, each

# A file of raw demonstrations has only the simulator's states.
_USUAL = {"obs": ("obs", "states"), "action": ("actions",), "reward": ("rewards",)}


def read(file: Hdf5, demos: list[str], reading: Reading) -> Parts:
    first = f"data/{demos[0]}"
    present = [path.removeprefix(f"{first}/") for path in file.leaves(first)]
    roles = named.choose(present, _USUAL, reading.fields)
    has_next = all(f"next_{name}" in present for name in roles["obs"])

    def episode(demo: str) -> Episodes:
        def column(name: str) -> Any:
            if (path := f"data/{demo}/{name}") not in file:
                raise ValueError(f"it lacks {path}.")
            return file[path]

        place = f"data/{demo}"
        rows = _columns.count_rows(f"{place}/{roles['action'][0]}", column(roles["action"][0]))
        logged = named.logged(place, roles, column, rows)
        if has_next:
            following = {
                name: _columns.fields(f"{place}/next_{name}", column(f"next_{name}"), rows)
                for name in roles["obs"]
            }
            logged = logged._replace(next_obs=nest("obs", following))
        if "dones" in present:  # It is set on every row of a success, while the episode goes on.
            done = _columns.flags(f"{place}/dones", column("dones"), rows)
            logged = logged._replace(terminated=logged.truncated & done)
        return split(logged)

    return each(episode, demos)
