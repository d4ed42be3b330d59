"""The folders are layers: each uses only those before it, and only what they declare."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = {
    "jaxreplay": "_backend _base _rollouts _storage _index _parts _buffers _wrappers saving _host "
    "tables datasets plots testing __init__ interop",
    "jaxreplay_agents": "_base _learners _envs _training robot recommend _cli cli "
    "__init__ __main__",
}
NAMED_TUPLE = {"_replace", "_asdict", "_fields", "_make"}
OF_OTHER_PACKAGES = {"_impl", "_observations"}


def sources():
    return {
        ".".join(file.relative_to(top.parent).with_suffix("").parts): file.read_text()
        for top in (ROOT / "jaxreplay", ROOT / "agents" / "jaxreplay_agents")
        for file in top.rglob("*.py")
    }


def layer(module):
    package, folder, *_ = module.split(".")
    return package, LAYERS[package].split().index(folder)


def imports(texts):
    """For each module, those of both packages that it imports."""

    def resolve(name):
        return next(filter(texts.__contains__, (name, f"{name}.__init__")), None)

    def named(nodes):
        for node in nodes:
            if isinstance(node, ast.Import):
                yield from (resolve(alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, "Imports are absolute."
                for alias in node.names:
                    yield resolve(f"{node.module}.{alias.name}") or resolve(node.module)
            elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
                yield from named(ast.iter_child_nodes(node))

    return {name: set(named(ast.parse(text).body)) - {None} for name, text in texts.items()}


def wrong_imports(texts):
    graph = imports(texts)
    graphlib.TopologicalSorter(graph).prepare()  # Raises at a cycle.

    def allowed(module, used):
        is_public = layer(used)[0] == "jaxreplay" and "._" not in used.removesuffix(".__init__")
        if module.startswith("jaxreplay.interop"):
            return is_public or layer(used) == layer(module) or used.endswith(".versions")
        if layer(module)[0] == layer(used)[0]:
            return layer(used) <= layer(module)
        return is_public

    return [
        (module, used) for module in graph for used in graph[module] if not allowed(module, used)
    ]


def trespasses(texts):
    """Uses of a private name that another folder defines, and lookups of members by name."""
    trees = {module: list(ast.walk(ast.parse(text))) for module, text in texts.items()}
    owners = {}
    for module, nodes in trees.items():
        for node in nodes:
            stored = isinstance(getattr(node, "ctx", None), ast.Store)
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                owners.setdefault(node.name, set()).add(layer(module))
            elif stored and isinstance(node, ast.Name):
                owners.setdefault(node.id, set()).add(layer(module))
            elif stored and isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                owners.setdefault(node.attr, set()).add(layer(module))

    def names(module, node):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            yield str(getattr(node.args[1], "value", ""))
            if module.startswith(("jaxreplay._wrappers", "jaxreplay._host")):
                yield "_by_name" * ("state" in ast.unparse(node) or "self._" in ast.unparse(node))

    return [
        (module, name)
        for module, nodes in trees.items()
        for node in nodes
        for name in names(module, node)
        if name.startswith("_")
        and not name.endswith("__")
        and name not in NAMED_TUPLE | OF_OTHER_PACKAGES
        if layer(module) not in owners.get(name, ())
    ]


def test_each_folder_imports_only_from_earlier_ones_and_agents_and_adapters_only_public_names():
    assert wrong_imports(sources()) == []


def test_no_module_touches_the_private_members_of_another_folder():
    assert trespasses(sources()) == []


def test_one_module_asks_for_the_version_of_jax():
    asking = [name for name, text in sources().items() if "jax.__version" in text]
    assert asking == ["jaxreplay._backend.versions"]


@pytest.mark.parametrize(
    ("module", "line", "check"),
    [
        ("jaxreplay._index.ring", "from jaxreplay._host import signals", wrong_imports),
        ("jaxreplay.plots", "import jaxreplay_agents._base.errors", wrong_imports),
        ("jaxreplay_agents.cli", "from jaxreplay._base import checks", wrong_imports),
        ("jaxreplay.interop.gymnasium", "from jaxreplay._base import checks", wrong_imports),
        ("jaxreplay._wrappers.mixed", "buffer.sampler._traits", trespasses),
        ("jaxreplay.saving._tables", "getattr(view, '_reach')", trespasses),
        ("jaxreplay._host.stateful", "hasattr(self._monitor, 'pop')", trespasses),
    ],
)
def test_a_planted_breach_is_found(module, line, check):
    texts = sources()
    assert [name for name, _ in check(texts | {module: texts[module] + line})] == [module]
