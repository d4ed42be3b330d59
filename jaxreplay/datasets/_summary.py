"""`summary()`, of episodes in memory or of a stream."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxreplay.datasets._columns import field_types
from jaxreplay.datasets._episode_data import EpisodeData

Summary = dict[str, Any]  # Its values are those of JSON, and each key has a type of its own.


def summarize(parts: Iterable[EpisodeData]) -> Summary:
    """Returns the summary of one or more parts, and keeps only their returns meanwhile."""
    summary: Summary = {"episodes": 0, "terminated": 0, "steps": 0, "transitions": 0}
    returns_by_part = []
    for part in parts:
        summary["episodes"] += len(part)
        summary["terminated"] += int(part.steps.terminated.sum())
        summary["steps"] += int(part.rows)
        summary["transitions"] += part.transitions
        if not part.has_rewards:
            summary["has_rewards"] = False
        returns_by_part.append(part.returns)

    returns = np.concatenate(returns_by_part)
    summary["mean_return"] = float(returns.mean())
    summary["min_return"] = float(returns.min())
    summary["max_return"] = float(returns.max())
    summary["fields"] = field_types(part.steps)  # All parts have the same.
    if part.texts:  # The last part's lists have those of all the others.
        summary["texts"] = {name: len(texts) for name, texts in part.texts.items()}
    return summary
