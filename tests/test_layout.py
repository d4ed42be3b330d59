"""The folders are layers: each uses only those before it."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = ROOT / "jaxreplay", ROOT / "jaxreplay_client", ROOT / "agents" / "jaxreplay_agents"
LAYERS = {
    "jaxreplay_client": "_messages _protocol _forks _fields _outbox _connection _sender _batch "
    "_client __init__",
    "jaxreplay": "_common _backend _base _rollouts _storage _index _parts _buffers _wrappers "
    "saving _host _service tables datasets plots testing __init__ interop",
    "jaxreplay_agents": "_base _learners _envs _training robot recommend _cli cli "
    "__init__ __main__",
}


def sources():
    return {
        ".".join(file.relative_to(top.parent).with_suffix("").parts): file.read_text()
        for top in PACKAGES
        for file in top.rglob("*.py")
    }


def layer(module):
    package, folder, *_ = module.split(".")
    return package, LAYERS[package].split().index(folder)


def imports(texts):
    """Returns what each module imports of our packages, also in functions or only for types."""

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
            else:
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
        if layer(used)[0] == "jaxreplay_client":
            return module.startswith("jaxreplay._service.") or used.endswith(".__init__")
        if layer(module)[0] == "jaxreplay_client":
            return False
        return is_public or used.startswith("jaxreplay._common.")

    return [
        (module, used) for module in graph for used in graph[module] if not allowed(module, used)
    ]


def test_each_folder_imports_only_from_earlier_ones_and_agents_and_adapters_only_public_names():
    assert wrong_imports(sources()) == []


def test_a_cycle_is_found_even_if_one_of_its_imports_is_only_for_types():
    texts = sources()
    texts["jaxreplay._buffers.core"] += "if TYPE_CHECKING:\n    import jaxreplay._buffers.engine"
    with pytest.raises(graphlib.CycleError):
        wrong_imports(texts)


def test_one_module_asks_for_the_version_of_jax():
    asking = [name for name, text in sources().items() if "jax.__version" in text]
    assert asking == ["jaxreplay._backend.versions"]


@pytest.mark.parametrize(
    ("module", "line"),
    [
        ("jaxreplay._index.ring", "from jaxreplay._host import limit"),
        ("jaxreplay._common.disk", "from jaxreplay._base import checks"),
        ("jaxreplay_client._fields", "from jaxreplay._common import integers"),
        ("jaxreplay_agents.cli", "from jaxreplay_client import _protocol"),
        ("jaxreplay.plots", "import jaxreplay_agents._base.errors"),
        ("jaxreplay_agents.cli", "from jaxreplay._base import checks"),
        ("jaxreplay.interop.gymnasium", "from jaxreplay._base import checks"),
    ],
)
def test_an_import_against_the_layers_is_found(module, line):
    texts = sources()
    assert [name for name, _ in wrong_imports(texts | {module: texts[module] + line})] == [module]
