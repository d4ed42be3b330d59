"""Finds which of a table's columns hold the observations, the actions, the rewards and the flags.

A flat file, CSV or Parquet, may spread a vector over several columns, such as `obs_x` and `obs_y`.
Here `x` and `y` are called the vector's components.
"""

import re
from collections.abc import Sequence

from jaxreplay.datasets._context import ReadContext
from jaxreplay.datasets._fields import REQUIRED_ROLES, USUAL_NAMES, Fields, Roles, all_columns
from jaxreplay.datasets._files.column_file import ColumnFile
from jaxreplay.datasets._formats.table_flags import LOGGED_FLAGS
from jaxreplay.datasets._messages import format_names

VECTOR_ROLES = ("obs", "action", "next_obs")
LABEL_ROLES = ("episode", "env", "clock")  # Their values are only compared, so any text will do.
_ROLES_THAT_SHOW_ENDS = {*LOGGED_FLAGS, "episode", "step", "continues", "clock"}

_USUAL_NAMES = USUAL_NAMES | {
    "start": ("episode_starts",),
    "d3rlpy_end": ("episode_terminals",),
    "d3rlpy_discrete": ("discrete_action",),
}
# The other names of a role's column. They serve where no column has one of the usual names, and
# the user has not put that column in the observation or the action.
_FLAG = r"(next\.|infos?[_./])?(is_|was_)?({})(_flags?)?"
_NUMBER = r"_?(ids?|idx|index|indices|num|number|no)"
_OTHER_NAMES = {
    "terminated": _FLAG.format("terminals?|terminated|terminations?"),
    "truncated": _FLAG.format(r"(time_?limit[._])?truncated|truncations?|truncs?|time_?outs?"),
    "done": _FLAG.format("dones?|dones?_float|episode_(done|over)") + "|is_last",
    "start": "episode_start|is_first",
    "episode": rf"episodes|(episode|eps?|traj|trajectory){_NUMBER}",
    "env": rf"(env|environment|worker|actor)({_NUMBER})?|(agent|run){_NUMBER}",
    "step": r"(episode_|time_?)?step|timesteps|(step|frame)_?(idx|index|num|number)",
    "clock": "t|time|timestamps?|frame|steps",  # These may also mean something else.
    "continues": "masks|not_?dones?|non_?terminals?|discounts?",  # These are 0 where a flag is 1.
    "valids": "valids",
}
_ROLES_THAT_TAKE_EVERY_MATCH = ("env", "step", "clock")
_LIKE_A_REWARD = r"^r(_?t)?$|reward|(?<![a-z])(rews?|rwd)(?![a-z])"

# The ends of names such as `action_logprob`, whose columns only describe the action.
_ABOUT_ACTION = re.compile(
    r"(.*_)?((log)?prob(s|ability|abilities)?|logps?|logits?|propensity|entropy|masks?|is_pad)"
    r"(_.*)?|dist_inputs|prev(_.*)?"
)
_PERHAPS_ABOUT_ACTION = re.compile(
    r"(means?|mu|(log_?)?std|sigma|noise)(_.*)?"
    r"|q|(q_?)?values?|scores?|confidence|names?|source|count|repeats?|time(stamp)?|(is_)?valid"
)


def find(file: ColumnFile, context: ReadContext, *, is_flat: bool) -> Roles:
    """Returns the file's columns for each role that it has any for."""
    present = list(file)
    fields = context.fields

    usual: Roles = {}
    roles: Roles = {}
    for role in _USUAL_NAMES:
        usual[role] = [] if role in fields.excluded else _by_usual_name(role, present, is_flat)
        if role in fields:
            # The user may also pick arrays inside the usual column, if that is a group.
            choices = dict.fromkeys([*present, *_leaves(file, usual[role])])
            roles[role] = fields.pick(role, list(choices))
        elif usual[role]:
            roles[role] = usual[role]
    if "action" not in fields:
        _require_no_doubtful_action(roles.get("action", []))
    roles |= _by_other_names(present, roles, fields)
    _require_enough_roles(present, roles, context)

    if "next_obs" in fields:
        in_obs_order = _match_next_obs(roles["obs"], roles["next_obs"])
        if len(in_obs_order) == len(roles["next_obs"]):
            roles["next_obs"] = in_obs_order
    elif "next_obs" not in fields.excluded and (is_flat or "obs" in fields):
        roles["next_obs"] = _find_next_obs(file, roles["obs"], usual["next_obs"], fields)

    for name in all_columns(roles):
        if present.count(name) > 1:
            raise ValueError(f"it has two columns named {name}. Keep one.")
    if is_flat:
        _note_unread_components(present, roles, context)
    return {role: names for role, names in roles.items() if names}


def score_header(present: Sequence[str], fields: Fields) -> int:
    """Returns how much these names look like a table's header."""
    known = {name for names in _USUAL_NAMES.values() for name in names}
    known |= {"step", "frame_index"}
    without_index = {re.sub(r"[\W_\d]+$", "", normalize(name)) for name in present}
    return len(known & without_index) + len(set(fields.names) & set(present))


def columns_named_like_rewards(present: Sequence[str], roles: Roles) -> list[str]:
    """Returns the columns without a role whose names suggest rewards, such as `Reward (total)`."""
    unused = _unused_columns(present, roles)
    return [name for name in unused if re.search(_LIKE_A_REWARD, normalize(name))]


def missing_columns_error(missing: Sequence[str], present: Sequence[str]) -> ValueError:
    """Returns the error for a file that has no column for some roles, by their usual names."""
    advice = "Name the columns with fields"
    if missing == ["terminals"]:
        advice += ", or give the episodes' length as the time limit"
    return ValueError(f"it lacks {', '.join(missing)}. It has {format_names(present)}. {advice}.")


def normalize(name: str) -> str:
    """Returns a name in lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def terminated_column(roles: Roles) -> str | None:
    """Returns the normalized name of the column of terminations, if there is one."""
    return normalize(roles["terminated"][0]) if "terminated" in roles else None


def has_rlds_ends(present: Sequence[str], roles: Roles) -> bool:
    """Returns whether the ends are flagged as in RLDS, where a last row logs no action."""
    return roles.get("done") == ["is_last"] and "is_first" in present


def component(name: str) -> str:
    """Returns which component of a vector a column holds: `x` for `obs_x` and `next_state.x`."""
    without_next = re.sub(r"^next[_.]|_next(?![a-z])", "", normalize(name))
    vector_names = "|".join(USUAL_NAMES["obs"] + USUAL_NAMES["action"])
    return re.sub(rf"^({vector_names})(?![a-z])[_./]?\[?|\]$", "", without_next)


def _leaves(file: ColumnFile, names: Sequence[str]) -> list[str]:
    return [leaf for name in names for leaf in file.leaves(name)]


def _unused_columns(present: Sequence[str], roles: Roles) -> list[str]:
    """Returns the columns that have no role. One that is an extra may take a second role."""
    used = {name for role, names in roles.items() if role != "extras" for name in names}
    return [name for name in present if name not in used]


def _by_usual_name(role: str, present: Sequence[str], is_flat: bool) -> list[str]:
    """Returns one column by its name, or else numbered ones, or else those whose names start so."""
    may_be_spread = is_flat and role in VECTOR_ROLES
    for usual_name in _USUAL_NAMES[role]:
        found = [name for name in present if normalize(name) == usual_name]
        if len(found) > 1:
            raise ValueError(f"it has both {found[0]} and {found[1]}. Keep one.")
        if not found and may_be_spread:
            found = _numbered_columns(usual_name, present)
        if found:
            return found
    if may_be_spread:
        for usual_name in _USUAL_NAMES[role]:
            found = _prefixed_columns(usual_name, role, present)
            if found:
                return found
    return []


def _numbered_columns(prefix: str, present: Sequence[str]) -> list[str]:
    """Returns columns such as `obs_0` and `obs[1]`, in order of their numbers."""
    pattern = re.compile(rf"{prefix}[_.\[]?(\d+)\]?")
    numbers = {}
    for name in present:
        match = pattern.fullmatch(normalize(name))
        if match:
            numbers[name] = int(match[1])
    return sorted(numbers, key=lambda name: numbers[name])


def _prefixed_columns(prefix: str, role: str, present: Sequence[str]) -> list[str]:
    """Returns columns such as `obs_x` and `obs.y`, less those that belong to something else."""
    found = [name for name in present if re.match(rf"{prefix}[_./]", normalize(name))]
    if role != "next_obs":
        of_next_row = set(_next_columns(found))
        found = [name for name in found if name not in of_next_row]
    if role == "action":
        found = [name for name in found if not _component_matches(name, _ABOUT_ACTION)]
    return found


def _component_matches(name: str, pattern: re.Pattern[str]) -> bool:
    """Returns whether the pattern is all that stands between `action_` and any number."""
    without_number = re.sub(r"_?\d+$", "", component(name))
    return bool(pattern.fullmatch(without_number))


def _require_no_doubtful_action(names: list[str]) -> None:
    """Raises if one of the action's columns may only describe it, as `action_std` may."""
    doubtful = [name for name in names if _component_matches(name, _PERHAPS_ABOUT_ACTION)]
    # All of `action_value_0` and `action_value_1` say the same, so none is out of place.
    without_numbers = {re.sub(r"\d+", "", component(name)) for name in names}
    if doubtful and len(without_numbers) > 1:
        raise ValueError(
            f"{doubtful[0]} may be a part of the action, or only describe it. Name the action's "
            f'columns, of {format_names(names)}, with fields={{"action": [...]}} '
            "(--fields action=...)."
        )


def _by_other_names(present: Sequence[str], roles: Roles, fields: Fields) -> Roles:
    """Returns columns for the roles that have none yet, by `_OTHER_NAMES`."""
    unused = _unused_columns(present, roles)
    found: Roles = {}
    for role, pattern in _OTHER_NAMES.items():
        names = [name for name in unused if re.fullmatch(pattern, normalize(name))]
        if names and role not in roles and role not in fields.excluded:
            found[role] = names if role in _ROLES_THAT_TAKE_EVERY_MATCH else names[:1]

    # What cannot matter is not read, so that it may hold anything.
    for role in _needless_roles(roles | found, fields):
        found.pop(role, None)
    if "clock" in found:
        found["clock"] = [name for name in found["clock"] if name not in roles.get("extras", ())]
    return found


def _needless_roles(roles: Roles, fields: Fields) -> list[str]:
    """Returns the roles that could tell nothing more than the file's other columns do."""
    needless = []
    # OGBench's `terminals` only ends a trajectory, and its `masks` and `valids` tell the rest.
    may_be_ogbench = terminated_column(roles) == "terminals"
    if "terminated" in roles and (not may_be_ogbench or "truncated" in roles):
        needless.append("continues")
    if not may_be_ogbench:
        needless.append("valids")
    if "episode" in roles:
        needless.append("start")
    if "step" in fields.excluded or roles.keys() & {"episode", "start", "done", "truncated"}:
        needless.append("clock")
    return needless


def _require_enough_roles(present: Sequence[str], roles: Roles, context: ReadContext) -> None:
    """Raises unless there are observations, actions, and some way to tell where episodes end."""
    missing = [_USUAL_NAMES[role][0] for role in REQUIRED_ROLES if role not in roles]
    shows_ends = context.time_limit or context.env_limit or roles.keys() & _ROLES_THAT_SHOW_ENDS
    if not shows_ends or ("d3rlpy_end" in roles and "terminated" not in roles):
        missing.append("terminals")
    if missing:
        raise missing_columns_error(missing, present)


def _find_next_obs(
    file: ColumnFile, obs: list[str], usual_next_obs: list[str], fields: Fields
) -> list[str]:
    """Returns the next observation's column for each of `obs`, or none if the file has none.

    It raises if the file has next observations that do not match, unless the user picked `obs`.
    """
    candidates = _next_columns([*file, *_leaves(file, usual_next_obs)])
    matched = _match_next_obs(obs, candidates)
    if matched or "obs" in fields:
        return matched
    components = {component(name) for name in candidates}
    unmatched = [name for name in obs if component(name) not in components]
    if unmatched and (usual_next_obs or len(unmatched) < len(obs)):
        raise ValueError(
            f"it has next observations, but none for {unmatched[0]}. Name their columns, in the "
            'observation\'s order, with fields={"next_obs": [...]}, or ignore them with None.'
        )
    return []


def _match_next_obs(obs: list[str], candidates: Sequence[str]) -> list[str]:
    """Returns the candidate with the same component as each of `obs`, or none if any has none."""
    by_component = {component(name): name for name in candidates}
    components = [component(name) for name in obs]
    are_distinct = len(set(components)) == len(components)
    if not are_distinct or not by_component.keys() >= set(components):
        return []
    return [by_component[each] for each in components]


def _next_columns(present: Sequence[str]) -> list[str]:
    """Returns those such as `next_obs_x` and `obs_x_next`, and `obs_next_x` beside `obs_x`."""
    normalized = set(map(normalize, present))

    def is_next(name: str) -> bool:
        if re.search(r"^next[_.]|_next$", name):
            return True
        without_next = re.sub(r"_next(?![a-z])", "", name, count=1)
        return without_next != name and without_next in normalized

    return [name for name in present if is_next(normalize(name))]


def _note_unread_components(present: Sequence[str], roles: Roles, context: ReadContext) -> None:
    """Notes the columns that are named like a part of the observation or the action, and unread."""
    used = set(all_columns(roles))
    unused = [name for name in present if name not in used]
    for role in REQUIRED_ROLES:
        prefix = rf"({'|'.join(USUAL_NAMES[role])})[_./]"
        unread = [name for name in unused if re.match(prefix, normalize(name))]
        if unread and role not in context.fields:
            read = format_names(roles[role])
            context.note(f"its {role} is {read}, without {format_names(unread)}.")
