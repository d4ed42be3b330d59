"""Lists every public name with its signature, as tests/public_api.txt spells them."""

import dataclasses
import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

MODULES = [
    "jaxreplay",
    "jaxreplay.saving",
    "jaxreplay.datasets",
    "jaxreplay.tables",
    "jaxreplay.interop.flashbax",
    "jaxreplay.interop.gymnasium",
    "jaxreplay.plots",
    "jaxreplay.testing",
    "jaxreplay_client",
    "jaxreplay_agents",
    "jaxreplay_agents.robot",
    "jaxreplay_agents.recommend",
]
# Made only by the library, with private fields.
OPAQUE = re.compile(r"\w+State|Ids")


def public() -> Iterator[tuple[str, str]]:
    """The module and the signature of every public name and member."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            thing = getattr(module, name)
            if inspect.ismodule(thing):
                continue
            opaque = OPAQUE.fullmatch(name) or getattr(thing, "_is_protocol", False)
            yield module.__name__, name + ("" if opaque else _parameters(thing))
            if inspect.isclass(thing) and not OPAQUE.fullmatch(name):
                for member, value in _members(thing):
                    call = "" if isinstance(value, property) else _parameters(value)
                    yield module.__name__, f"{name}.{member}{call}"


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    ours = [base for base in kind.__mro__ if base.__module__.startswith("jaxreplay")]
    fields = (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    for name in dict.fromkeys(name for base in ours for name in vars(base)):
        value = getattr(kind, name, None)
        is_code = isinstance(value, property) or (callable(value) and not inspect.isclass(value))
        if is_code and not name.startswith("_") and name not in fields and _is_ours(value):
            yield name, value


def _is_ours(value: Any) -> bool:
    function = inspect.unwrap(value.fget if isinstance(value, property) else value)
    return function.__module__.startswith("jaxreplay")


def _parameters(thing: Any) -> str:
    bare = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(thing).parameters.values()
        # Flax adds the last two to every module.
        if parameter.name not in ("self", "parent") and not parameter.name.startswith("_")
        if not (parameter.name == "name" and hasattr(thing, "apply"))
    ]
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(bare)))
