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

        if isinstance(view, jxr.Chunks):
            return self.chunk(run, t, over)
        return self.transition(view, run, t, over)

    def transition(self, view, run, t, over):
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

    def chunk(self, run, t, over):
        view = self.view
        n_step = jxr.NStep(view.horizon, view.gamma or 1, view.history)
        needs, whole = self.transition(n_step, run, t, over)
        if whole is None:
            return [], None
        times = range(t, t + view.horizon)
        actions = [run[min(i, len(run) - 1)].name for i in times]
        chunk = jxr.Chunk(whole.obs, actions, [i < len(run) for i in times], whole.extras)
        if view.gamma is None:
            return needs, chunk
        return needs, chunk._replace(
            reward=whole.reward, discount=whole.discount, next_obs=whole.next_obs
        )

    def place(self, step):
        """The step's episode, its position there, and the stored steps of its environment."""
        ((env, episode),) = [(i, e) for i, own in enumerate(self.envs) for e in own if step in e]
        return episode, episode.index(step), self.stored(env)

    def shifted(self, step, offset):
        """The step that `shift` names, or None."""
        if step is None:
            return None
        episode, t, stored = self.place(step)
        if step in stored and 0 <= t + offset < len(episode) and episode[t + offset] in stored:
            return episode[t + offset]
        return None

    def steps_left(self, step):
        if self.shifted(step, 0) is None:
            return 0
        episode, t, _ = self.place(step)
        return len(episode) - 1 - t

    def stored_field(self, step, field, n, history):
        """One field of a step under `NStep(n, 0.5, history)`, or None if it is not all stored."""
        if self.shifted(step, 0) is None:
            return None
        episode, t, stored = self.place(step)
        if field in ("obs", "action", "extras"):
            n = 1
        _, row = self.transition(jxr.NStep(n, 0.5, history), episode, t, episode[-1].ended)
        newest_frame = {"obs": t, "next_obs": min(t + n, len(episode))}.get(field)
        oldest = t if newest_frame is None else min(max(newest_frame - history + 1, 0), t)
        return getattr(row, field) if row and episode[oldest] in stored else None

    def goals(self, step):
        """What hindsight may aim a step at."""
        episode, t, stored = self.place(step)
        start = {"final": -1, "episode": 0}.get(self.view.strategy, t)
        return [other.next_obs for other in episode[start:] if other in stored]
