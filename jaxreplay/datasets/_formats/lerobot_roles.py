"""Finds which of a LeRobot data set's features are the observation, the action and the reward."""

import re

from jaxreplay.datasets._context import ReadContext
from jaxreplay.datasets._fields import Fields, Roles, all_columns
from jaxreplay.datasets._files.metadata import JsonObject
from jaxreplay.datasets._formats.lerobot_meta import TASK, Meta
from jaxreplay.datasets._formats.separate_episodes import choose_roles
from jaxreplay.datasets._messages import format_names

_USUAL_NAMES = {
    "obs": ("observation",),
    "action": ("action", "actions"),
    "reward": ("next.reward", "reward", "rewards"),
}
_TEXT_KINDS = ("string", "language")
# openpi's converters give the observation's features no prefix.
_OPENPI_STATE = re.compile(r"state(\..+)?|(joint|gripper|cartesian)_position")
_NEVER_OBSERVED = re.compile(
    r"timestamp|(.+_)?index|actions?([._].+)?|rewards?|discount|done|terminated|truncated|is_.+"
    r"|(next|complementary_info)\..+"
)


def choose(meta: Meta, context: ReadContext) -> Roles:
    """Returns each role's features, and warns of any camera that is left out unasked."""
    depth_videos = [name for name, feature in meta.features.items() if _is_depth_video(feature)]
    present = [
        name
        for name in meta.features
        if meta.kind(name) not in _TEXT_KINDS and name not in depth_videos
    ]
    texts = [name for name in meta.features if meta.kind(name) == "string"]
    if meta.has_listed_tasks:
        texts.append(TASK)
    if "obs" in context.fields:
        return choose_roles(present, _USUAL_NAMES, context.fields, texts)

    cameras = [
        name for name in present if meta.is_camera(name) and not _NEVER_OBSERVED.fullmatch(name)
    ]
    openpi_obs = [name for name in present if name in cameras or _OPENPI_STATE.fullmatch(name)]
    has_usual_obs = any(re.match(r"observation($|[./])", name) for name in present)
    if has_usual_obs or not openpi_obs:
        roles = choose_roles(present, _USUAL_NAMES, context.fields, texts)
    else:
        roles = _choose_openpi_roles(present, openpi_obs, context.fields, texts)

    unread = [name for name in cameras if name not in all_columns(roles)]
    if unread:
        context.warn_missing(
            f"cameras outside its observation are not read: {format_names(unread)}. Pick them in "
            "fields."
        )
    if depth_videos:
        context.warn_missing(f"depth videos are not read: {', '.join(depth_videos)}.")
    return roles


def _choose_openpi_roles(
    present: list[str], observed: list[str], fields: Fields, texts: list[str]
) -> Roles:
    """Returns roles whose observation is `observed`. Raises if another feature may be so too."""
    roles = choose_roles(present, _USUAL_NAMES | {"obs": observed}, fields, texts)
    taken = roles["action"] + roles["reward"] + roles["extras"]
    roles["obs"] = [name for name in observed if name not in taken]
    others = [name for name in present if name not in observed + taken]
    unknown = [name for name in others if not _NEVER_OBSERVED.fullmatch(name)]
    if unknown or not roles["obs"]:
        raise ValueError(
            f"it lacks observation. It has {format_names(observed + unknown)}. Pick those that "
            "are observed with fields."
        )
    return roles


def _is_depth_video(feature: JsonObject) -> bool:
    """Returns whether a video's pixels are quantized distances, which would pass for colours."""
    info = (feature.get("video_info") or {}) | (feature.get("info") or {})
    if feature["dtype"] != "video":
        return False
    return any(value for key, value in info.items() if key.endswith("is_depth_map"))
