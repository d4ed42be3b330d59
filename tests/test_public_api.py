"""What users may rely on changes only on purpose."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from public_names import MODULES, public

import jaxreplay
from jaxreplay_agents import cli

ROOT = Path(__file__).parent.parent


def commands(parser):
    words = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for each in action.choices.values():
                yield from commands(each)
        elif action.dest != "help":
            words.append("/".join(action.option_strings) or action.metavar)
    if words:
        yield " ".join([parser.prog, *words])


def listing():
    names = [f"{module}.{signature}" for module, signature in public()]
    return [*names, *commands(cli._parser())]


def test_names_signatures_and_flags_are_those_on_the_list():
    listed = Path(__file__).with_name("public_api.txt").read_text().splitlines()
    assert sorted(listing()) == sorted(listed)


def test_the_api_reference_lists_every_public_name():
    page = (ROOT / "docs" / "api.rst").read_text()
    names = re.findall(r"^\.\. auto(?:class|function):: (\w+)$", page, re.MULTILINE)
    modules = re.findall(r"^\.\. automodule:: (\S+)$", page, re.MULTILINE)
    assert sorted(modules) == sorted(MODULES[1:])
    imported = [name for name in modules if "_" not in name and "interop" not in name]
    submodules = [name.removeprefix("jaxreplay.") for name in imported]
    assert sorted(names + submodules) == sorted(jaxreplay.__all__)


def test_importing_the_library_loads_nothing_heavy():
    code = "import sys, jaxreplay, jaxreplay.datasets; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"flax", "optax", "orbax", "tensorstore", "matplotlib", "h5py", "pyarrow", "gymnasium"}
    assert "jaxreplay.saving" in loaded
    assert not heavy & {name.partition(".")[0] for name in loaded}
