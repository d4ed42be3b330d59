"""The program of one actor of `train --actors`. `ActorPool` starts it, and says how they talk."""

import _thread
import contextlib
import json
import os
import signal
import sys
import threading
import time
import traceback

from jaxreplay_agents._cli import trainers
from jaxreplay_agents._cli.settings import with_settings
from jaxreplay_agents._cli.train_env import describe_env
from jaxreplay_agents._envs import gym
from jaxreplay_agents._learners.registry import AGENTS
from jaxreplay_agents._training.actor import act
from jaxreplay_agents._training.actor_pool import LOST_CONNECTION, SECONDS_TO_STOP, Orders


def main() -> None:
    orders = Orders(**json.loads(sys.stdin.readline()))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may have had it ignored.
    threading.Thread(target=_stop_when_input_ends, daemon=True).start()
    reports = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What an environment prints is no report.

    job = orders.job
    env = describe_env(job["env"], job["agent"], in_gymnasium=True)
    make_recipe = AGENTS[job["agent"]].recipes["train"]
    defaults = make_recipe(env.evaluator.obs_shape, env.evaluator.actions)
    trainer = trainers.make_apex_trainer(with_settings(defaults, job["settings"]), env)
    envs = gym.open_vector(job["env"], len(orders.envs), frames=env.frames)
    with contextlib.closing(envs):
        for returns in act(trainer, envs, orders):
            print(json.dumps(returns), file=reports)


def _stop_when_input_ends() -> None:
    """Interrupts the actor, so that it closes its environments. If it is stuck, this ends it."""
    os.read(sys.stdin.fileno(), 1)
    _thread.interrupt_main()
    time.sleep(SECONDS_TO_STOP)
    os._exit(1)


if __name__ == "__main__":
    try:
        main()
    except (KeyboardInterrupt, BrokenPipeError):
        pass  # The learner has stopped.
    except ConnectionError as error:
        print(f"An actor has lost a connection. {error}", file=sys.stderr)
        os._exit(LOST_CONNECTION)
    except Exception:
        traceback.print_exc()
    # A normal exit would wait to hand over the last steps, which nobody may be there to take.
    os._exit(1)
