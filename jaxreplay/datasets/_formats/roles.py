"""Which of a table's columns hold the observations, the actions, the rewards and the flags."""

import re
from collections.abc import Callable, Sequence

from jaxreplay.datasets._fields import SPELLINGS, Fields, listed
from jaxreplay.datasets._reading import Reading

Roles = dict[str, list[str]]

VECTORS = ("obs", "action", "next_obs")
LABELS = ("episode", "env", "clock")  # Their values are only compared, so they may be any text.

_SPELLINGS = SPELLINGS | {
    "start": ("episode_starts",),
    "d3rlpy_end": ("episode_terminals",),
    "d3rlpy_discrete": ("discrete_action",),
}
# The other names of a role's column. They serve where no column has one of the spellings above,
# and the user has not put that column in the observation or the action.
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
_ENDS = {"terminated", "truncated", "done", "start", "d3rlpy_end", "episode", "step", "continues"}

# The ends of names such as `action_logprob`, whose columns only describe the action.
_ABOUT_ACTION = re.compile(
    r"(.*_)?((log)?prob(s|ability|abilities)?|logps?|logits?|propensity|entropy|masks?|is_pad)"
    r"(_.*)?|dist_inputs|prev(_.*)?"
)
_PERHAPS_ABOUT_ACTION = re.compile(
    r"(means?|mu|(log_?)?std|sigma|noise)(_.*)?"
    r"|q|(q_?)?values?|scores?|confidence|names?|source|count|repeats?|time(stamp)?|(is_)?valid"
)


def find(
    present: Sequence[str], reading: Reading, leaves: Callable[[str], list[str]], *, flat: bool
) -> Roles:
    """Returns the file's columns for each role that it has any for.

    A `flat` file, CSV or Parquet, may spread a vector over columns.
    """
    fields = reading.fields
    roles: Roles = {}
    usual: Roles = {}
    for role in _SPELLINGS:
        usual[role] = [] if role in fields.declined else _usual(role, present, flat)
        groups = [leaf for name in usual[role] if role in fields for leaf in leaves(name)]
        roles[role] = fields.pick(role, list(dict.fromkeys([*present, *groups]))) or usual[role]
    if "action" not in fields:
        _refuse_doubtful_action(roles["action"])
    roles = {role: names for role, names in roles.items() if names}
    roles |= _by_other_names(present, roles, fields)
    _require_enough(present, roles, reading)

    if "next_obs" in fields:
        paired = _paired(roles["obs"], roles["next_obs"])
        if len(paired) == len(roles["next_obs"]):
            roles["next_obs"] = paired
    elif "next_obs" not in fields.declined and (flat or "obs" in fields):
        groups = [leaf for name in usual["next_obs"] for leaf in leaves(name)]
        following = _next_columns([*present, *groups])
        roles["next_obs"] = _paired(roles["obs"], following)
        if not roles["next_obs"] and "obs" not in fields:
            _refuse_unpaired(roles["obs"], following, usual["next_obs"])

    for name in (name for names in roles.values() for name in names):
        if present.count(name) > 1:
            raise ValueError(f"it has two columns named {name}. Keep one.")
    if flat:
        _note_unread_parts(present, roles, reading)
    return {role: names for role, names in roles.items() if names}


def score(present: Sequence[str], fields: Fields) -> int:
    """Returns how much these names look like a table's header."""
    known = {name for spellings in _SPELLINGS.values() for name in spellings}
    known |= {"step", "frame_index"}
    stems = {re.sub(r"[\W_\d]+$", "", plain(name)) for name in present}
    return len(known & stems) + len(set(fields.names) & set(present))


def like_rewards(present: Sequence[str], roles: Roles) -> list[str]:
    """Returns the columns without a role whose names suggest rewards, such as `Reward (total)`."""
    used = {name for role, names in roles.items() if role != "extras" for name in names}
    pattern = r"^r(_?t)?$|reward|(?<![a-z])(rews?|rwd)(?![a-z])"
    return [name for name in present if name not in used and re.search(pattern, plain(name))]


def lacks(missing: Sequence[str], present: Sequence[str]) -> ValueError:
    """Returns the error for a file that has no column for some roles, by their usual names."""
    limit = ", or give the episodes' length as the time limit" if missing == ["terminals"] else ""
    return ValueError(
        f"it lacks {', '.join(missing)}. It has {listed(present)}. "
        f"Name the columns with fields{limit}."
    )


def plain(name: str) -> str:
    """Returns a name in lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def part(name: str) -> str:
    """Returns which part of a vector a column holds: `x` for `obs_x` and for `next_state.x`."""
    now = re.sub(r"^next[_.]|_next(?![a-z])", "", plain(name))
    stems = "|".join(SPELLINGS["obs"] + SPELLINGS["action"])
    return re.sub(rf"^({stems})(?![a-z])[_./]?\[?|\]$", "", now)


def _usual(role: str, present: Sequence[str], flat: bool) -> list[str]:
    """Returns one column by its name, or else numbered ones, or else those whose names start so."""
    spread = flat and role in VECTORS
    for spelling in _SPELLINGS[role]:
        found = [name for name in present if plain(name) == spelling]
        if len(found) > 1:
            raise ValueError(f"it has both {found[0]} and {found[1]}. Keep one.")
        if not found and spread:
            pattern = re.compile(rf"{spelling}[_.\[]?(\d+)\]?")
            numbers = {n: int(m[1]) for n in present if (m := pattern.fullmatch(plain(n)))}
            found = sorted(numbers, key=numbers.__getitem__)
        if found:
            return found
    for spelling in _SPELLINGS[role] if spread else ():
        if found := _starting_with(spelling, role, present):
            return found
    return []


def _starting_with(spelling: str, role: str, present: Sequence[str]) -> list[str]:
    found = [name for name in present if re.match(rf"{spelling}[_./]", plain(name))]
    if role != "next_obs":
        following = set(_next_columns(found))
        found = [name for name in found if name not in following]
    if role == "action":
        found = [name for name in found if not _is_named(name, _ABOUT_ACTION)]
    return found


def _is_named(name: str, pattern: re.Pattern[str]) -> bool:
    """Returns whether the pattern is all that stands between `action_` and any number."""
    return bool(pattern.fullmatch(re.sub(r"_?\d+$", "", part(name))))


def _refuse_doubtful_action(names: list[str]) -> None:
    doubtful = [name for name in names if _is_named(name, _PERHAPS_ABOUT_ACTION)]
    # All of `action_value_0` and `action_value_1` say the same, so none is out of place.
    if doubtful and len({re.sub(r"\d+", "", part(name)) for name in names}) > 1:
        raise ValueError(
            f"{doubtful[0]} may be a part of the action, or only describe it. Name the action's "
            f'columns, of {listed(names)}, with fields={{"action": [...]}} (--fields action=...).'
        )


def _note_unread_parts(present: Sequence[str], roles: Roles, reading: Reading) -> None:
    used = {name for names in roles.values() for name in names}
    for role in ("obs", "action"):
        prefix = rf"({'|'.join(SPELLINGS[role])})[_./]"
        unread = [name for name in present if name not in used and re.match(prefix, plain(name))]
        if unread and role not in reading.fields:
            reading.note(f"its {role} is {listed(roles[role])}, without {listed(unread)}.")


def _by_other_names(present: Sequence[str], roles: Roles, fields: Fields) -> Roles:
    taken = {name for role, names in roles.items() if role != "extras" for name in names}
    found: Roles = {}
    for role, pattern in _OTHER_NAMES.items():
        names = [name for name in present if re.fullmatch(pattern, plain(name))]
        names = [name for name in names if name not in taken]
        if names and role not in roles and role not in fields.declined:
            found[role] = names if role in ("env", "step", "clock") else names[:1]

    # What cannot matter is not read, so that it may hold anything.
    known = roles | found
    flag = plain(known.get("terminated", [""])[0])
    if flag and (flag != "terminals" or "truncated" in known):
        found.pop("continues", None)
    if flag != "terminals":
        found.pop("valids", None)
    if "episode" in known:
        found.pop("start", None)
    if "step" in fields.declined or known.keys() & {"episode", "start", "done", "truncated"}:
        found.pop("clock", None)
    if "clock" in found:
        found["clock"] = [name for name in found["clock"] if name not in known.get("extras", ())]
    return found


def _require_enough(present: Sequence[str], roles: Roles, reading: Reading) -> None:
    missing = [_SPELLINGS[role][0] for role in ("obs", "action") if role not in roles]
    has_ends = reading.time_limit or reading.env_limit or roles.keys() & {*_ENDS, "clock"}
    if not has_ends or ("d3rlpy_end" in roles and "terminated" not in roles):
        missing.append("terminals")
    if missing:
        raise lacks(missing, present)


def _paired(obs: list[str], following: Sequence[str]) -> list[str]:
    """Returns the next observation's column for each of `obs`, or none if any has none."""
    by_part = {part(name): name for name in following}
    parts = [part(name) for name in obs]
    if len(set(parts)) < len(parts) or not by_part.keys() >= set(parts):
        return []
    return [by_part[each] for each in parts]


def _refuse_unpaired(obs: list[str], following: list[str], usual: list[str]) -> None:
    parts = {part(name) for name in following}
    lacking = [name for name in obs if part(name) not in parts]
    if lacking and (usual or len(lacking) < len(obs)):
        raise ValueError(
            f"it has next observations, but none for {lacking[0]}. Name their columns, in the "
            'observation\'s order, with fields={"next_obs": [...]}, or ignore them with None.'
        )


def _next_columns(present: Sequence[str]) -> list[str]:
    """Returns those such as `next_obs_x` and `obs_x_next`, and `obs_next_x` beside `obs_x`."""
    plains = set(map(plain, present))

    def is_next(name: str) -> bool:
        now = re.sub(r"_next(?![a-z])", "", name, count=1)
        return bool(re.search(r"^next[_.]|_next$", name)) or (now != name and now in plains)

    return [name for name in present if is_next(plain(name))]
