"""Records a noisy scripted driver in IR-SIM, pretrains on its log, and compares goal rates."""

import argparse
import collections
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import irsim
import numpy as np
import yaml

from jaxreplay_agents import robot

Record = dict[str, Any]
Driver = Callable[[Record], np.ndarray]  # To [v, w], in m/s and rad/s.

STEPS = 10_000
EPISODES = 100
TIME_LIMIT = 150
LOW = np.array([0.0, -1.0])
HIGH = np.array([0.5, 1.0])
NOISE = np.array([0.1, 0.5])
BEAMS = np.linspace(-math.pi / 2, math.pi / 2, 180)
WORLD = {
    "world": {"width": 8, "height": 8, "step_time": 0.3, "collision_mode": "stop"},
    "robot": {
        "kinematics": {"name": "diff"},
        "shape": {"name": "circle", "radius": 0.2},
        "vel_min": LOW.tolist(),
        "vel_max": HIGH.tolist(),
        "goal_threshold": 0.3,
        "sensors": [{"name": "lidar2d", "range_max": 7, "number": len(BEAMS)}],
    },
    "obstacle": [
        {"number": 3, "shape": {"name": "circle", "radius": 0.5}},
        {"number": 3, "shape": {"name": "rectangle", "length": 1.0, "width": 0.6}},
        {
            "shape": {"name": "linestring", "vertices": [[0, 0], [8, 0], [8, 8], [0, 8], [0, 0]]},
            "state": [0, 0, 0],
        },
    ],
}


class Room:
    """A walled room in which each episode has its own obstacles, start and goal."""

    def __init__(self, folder: Path) -> None:
        (folder / "world.yaml").write_text(yaml.safe_dump(WORLD))
        self.env = irsim.make(str(folder / "world.yaml"), headless=True, log_level="CRITICAL")

    def play(self, drive: Driver, seed: int) -> Iterator[Record]:
        self._arrange(np.random.default_rng(seed))
        record = self._observe(np.zeros(2))
        yield record
        for _ in range(TIME_LIMIT):
            action = np.clip(drive(record), LOW, HIGH)
            self.env.step(action.reshape(2, 1))
            record = self._observe(action)
            yield record
            if record["goal"] or record["collision"]:
                break

    def _arrange(self, rng: np.random.Generator) -> None:
        poses: list[np.ndarray] = []
        while len(poses) < 8:
            pose = rng.uniform([0.8, 0.8, -math.pi], [7.2, 7.2, math.pi])
            if all(math.dist(pose[:2], other[:2]) > 1.3 for other in poses):
                poses.append(pose)
        self.env.robot.set_goal(poses[0].tolist(), init=True)
        for body, pose in zip(
            [self.env.robot, *self.env.obstacle_list[:6]], poses[1:], strict=True
        ):
            body.set_state(pose, init=True)
        self.env.reset()

    def _observe(self, action: np.ndarray) -> Record:
        body = self.env.robot
        dx, dy = (body.goal - body.state)[:2, 0]
        bearing = math.atan2(dy, dx) - body.state[2, 0]
        ranges = np.asarray(self.env.get_lidar_scan()["ranges"])
        return {
            "latest_scan": np.where(ranges < 6.999, ranges, np.inf).tolist(),
            "distance": math.hypot(dx, dy),
            "cos": math.cos(bearing),
            "sin": math.sin(bearing),
            "collision": bool(body.collision),
            "goal": bool(body.arrive),
            "action": action.tolist(),
        }


def scripted(record: Record) -> np.ndarray:
    """Steers for the clear heading that is nearest to the goal's, and slows to turn or to stop."""
    ranges = np.minimum(record["latest_scan"], 7)
    apart = BEAMS[None] - BEAMS[:, None]
    in_the_way = (np.abs(ranges * np.sin(apart)) < 0.35) & (np.cos(apart) > 0)
    room = np.where(in_the_way, ranges * np.cos(apart), 7).min(axis=1)
    bearing = math.atan2(record["sin"], record["cos"])
    blocked = np.maximum(min(1.2, record["distance"]) - room, 0)
    heading = BEAMS[np.argmin(np.abs(BEAMS - bearing) + 5 * blocked)]
    speed = min(0.5 * math.cos(heading), room[len(BEAMS) // 2] - 0.25)
    return np.clip([speed, 2 * heading], LOW, HIGH)


def noisy(seed: int) -> Driver:
    rng = np.random.default_rng(seed)
    return lambda record: scripted(record) + rng.normal(0, NOISE)


def record_log(room: Room, path: Path) -> None:
    records: dict[int, Record] = {}
    drive = noisy(0)
    key = 0
    episode = 0
    while len(records) < STEPS:
        for record in room.play(drive, seed=episode):
            key += 1
            records[key] = record
        key += 1  # The gap marks a reset, which a time-out does not.
        episode += 1
    path.write_text(yaml.dump(dict(list(records.items())[:STEPS]), Dumper=yaml.CSafeDumper))


def report(name: str, room: Room, drive: Driver) -> None:
    endings: collections.Counter[str] = collections.Counter()
    lengths = []
    for episode in range(EPISODES):
        *earlier, last = room.play(drive, seed=1_000_000 + episode)  # Not the log's rooms.
        if last["collision"]:
            endings["collision"] += 1
        elif last["goal"]:
            endings["goal"] += 1
            lengths.append(len(earlier))
        else:
            endings["time-out"] += 1
    rates = (
        f"{each} {endings[each] / EPISODES:4.0%}" for each in ("goal", "collision", "time-out")
    )
    steps = f"{np.mean(lengths):.1f}" if lengths else "-"
    print(f"{name:10}", *rates, f"steps to a goal {steps}", sep="   ", flush=True)


def learned(path: Path, **settings: Any) -> Driver:
    policy = robot.pretrain(path, low=LOW, high=HIGH, progress=False, **settings).policy
    return lambda record: np.asarray(policy.command(robot.default_state(record)[0]))


DRIVERS: dict[str, Callable[[Path], Driver]] = {
    "noisy": lambda path: noisy(1),
    "noiseless": lambda path: scripted,
    "untrained": lambda path: learned(path, steps=1),  # TD3's actor first moves at update two.
    "td3bc": lambda path: learned(path, agent="td3bc"),
    "iql": lambda path: learned(path, agent="iql"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", type=Path, help="where to keep the log; one that exists is reused")
    parser.add_argument("--drivers", nargs="*", choices=DRIVERS, default=DRIVERS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        room = Room(Path(folder))
        path = args.log or Path(folder, "log.yml")
        if not path.exists():
            record_log(room, path)
            print(robot.load(path, low=LOW, high=HIGH, progress=False))
        for name in args.drivers:
            report(name, room, DRIVERS[name](path))


if __name__ == "__main__":
    main()
