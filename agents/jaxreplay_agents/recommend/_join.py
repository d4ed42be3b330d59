"""The rows of several files as one sorted log."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from jaxreplay_agents.recommend._columns import Columns, feature_names
from jaxreplay_agents.recommend._ids import join_ids, sort_order
from jaxreplay_agents.recommend._impressions import Impressions
from jaxreplay_agents.recommend._log_file import FileRows
from jaxreplay_agents.recommend._vocabulary import Labels

_MICROSECONDS_PER_HOUR = 3600 * 10**6
_FIRST_WEEKDAY = 3  # 1970 began on a Thursday.


def join_files(parts: Sequence[FileRows], columns: Columns) -> Impressions:
    """Returns the files' rows as one log, sorted by user, time, item and reward."""
    time = np.concatenate([part.time for part in parts])
    user = None
    if columns.user is not None:
        user = join_ids([part.user for part in parts])
    propensity = None
    if columns.propensity is not None:
        propensity = np.concatenate([cast(np.ndarray, part.propensity) for part in parts])

    features: dict[str, np.ndarray | Labels] = {}
    for name in feature_names(columns):
        pieces = [part.features[name] for part in parts]
        features[name] = join_ids(pieces) if name in columns.categories else np.concatenate(pieces)
    if columns.clock:
        features |= _clock_features(time)

    log = Impressions(
        columns=columns,
        user=user,
        item=join_ids([part.item for part in parts]),
        time=time,
        reward=np.concatenate([part.reward for part in parts]),
        propensity=propensity,
        features=features,
    )
    sort_keys = [log.time, log.item.codes, log.reward]
    if user is not None:
        sort_keys.insert(0, user.codes)
    return log._take(sort_order(*sort_keys))


def _clock_features(time: np.ndarray) -> dict[str, Labels]:
    """Returns each row's hour and weekday in UTC. Monday is 0."""
    hours = time // _MICROSECONDS_PER_HOUR
    days = hours // 24
    names = np.arange(24).astype(str).astype(object)
    return {
        "hour": Labels(hours % 24, names),
        "weekday": Labels((days + _FIRST_WEEKDAY) % 7, names),
    }
