"""Trajectories as plain lists of episodes, and the windows that each view should give of them."""

import collections
import dataclasses

import jaxreplay as jxr


@dataclasses.dataclass(eq=False)
class Moment:
    """One step. Its `name` is its action, and no other step has it."""

    name: int
    obs: int
    reward: float
    next_obs: int
    terminated: bool
    truncated: bool
    priority: float = 1.0
    uses: int = 0

    @property
    def fields(self):
        flags = self.terminated, self.truncated
        return jxr.Step(self.obs, self.name, self.reward, self.next_obs, *flags, extras=-self.name)

    @property
    def ended(self):
        return self.terminated or self.truncated


class Episodes:
    def __init__(self, buffer):
        self.view, self.room = buffer.view, buffer.capacity // buffer.num_envs
        self.envs = [[] for _ in range(buffer.num_envs)]
        self.counts = collections.Counter()

    def open_episode(self, env):
        episodes = self.envs[env]
        return episodes[-1] if episodes and not episodes[-1][-1].ended else None

    def cut(self, env):
        if episode := self.open_episode(env):
            episode[-1].truncated = True
            self.counts["cuts"] += 1

    def add(self, env, step):
        episode = self.open_episode(env)
        if episode and episode[-1].next_obs == step.obs:
            episode.append(step)
        else:
            self.cut(env)
            self.envs[env].append([step])
        self.counts["added"] += 1

    def refuse(self, env):
        self.cut(env)
        self.counts["refused_invalid"] += 1

    def stored(self, env):
        """The steps whose observation is among the environment's latest."""
        observations = [step for episode in self.envs[env] for step in [*episode, None]]
        return [step for step in observations[-self.room :] if step]

    def windows(self):
        """For each step that can be drawn, oldest first, the row that it gives."""
        rows = {}
        for env, episodes in enumerate(self.envs):
            stored, firsts = self.stored(env), [episode[0] for episode in episodes]
            across = getattr(self.view, "across_episodes", False)
            for run in [[s for episode in episodes for s in episode]] if across else episodes:
                for t, step in enumerate(run):
                    needs, row = self.window(run, t, not across and run[-1].ended, firsts)
                    if row and all(each in stored for each in needs):
                        rows[step] = row
        return dict(sorted(rows.items(), key=lambda pair: pair[0].name))

    def window(self, run, t, over, firsts):
        view = self.view
        if isinstance(view, jxr.Sequences):
            if t % view.period or not (over or t + view.length <= len(run)):
                return [], None
            times = range(t - view.burn_in, t + view.length)
            steps = [run[i] if 0 <= i < len(run) else None for i in times]
            rows = [
                (*s.fields, True, i < t, s in firsts) if s else (0,) * 10
                for i, s in zip(times, steps, strict=True)
            ]
            return filter(None, steps), jxr.Window(*map(list, zip(*rows, strict=True)))

        n, history = getattr(view, "n", 1), getattr(view, "history", 1)
        if not over and (t + n > len(run) or getattr(view, "strategy", "") == "final"):
            return [], None
        taken = run[t : t + (getattr(view, "horizon", None) or n)]
        seen = [step.obs for step in run] + [run[-1].next_obs]
        blank = 0 if getattr(view, "padding", "") == "zeros" else seen[0]

        def stack(last):
            frames = [seen[i] if i >= 0 else blank for i in range(last - history + 1, last + 1)]
            return frames if history > 1 else frames[0]

        return run[max(0, t - history + 1) : t + n], jxr.Transition(
            obs=stack(t),
            action=run[t].name,
            reward=sum(view.gamma**i * step.reward for i, step in enumerate(taken)),
            discount=0 if taken[-1].terminated else view.gamma ** len(taken),
            next_obs=stack(t + len(taken)),
            extras=-run[t].name,
        )

    def goals(self, step):
        """What hindsight may aim a step at."""
        ((env, episode),) = [(i, e) for i, own in enumerate(self.envs) for e in own if step in e]
        start = {"final": -1, "episode": 0}.get(self.view.strategy, episode.index(step))
        return [other.next_obs for other in episode[start:] if other in self.stored(env)]
