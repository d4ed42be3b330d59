"""Sphinx settings for `make docs`. The repository is the source folder, so links work in both."""

import inspect
import re

project = html_title = "jaxreplay"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/*", "benchmarks/*.md"]
exclude_patterns = [".*", "runs", "site"]  # So that these are not even searched.

html_theme = "furo"  # It uses system fonts, and loads nothing from another host.
html_show_copyright = html_copy_source = False
myst_heading_anchors = 3
default_role = "code"  # `x` is code in a docstring, as in Markdown.
toc_object_entries_show_parents = "hide"

add_module_names = False
autodoc_typehints = "none"  # The docstrings give shapes, which the types cannot.
autodoc_default_options = {"members": True, "undoc-members": True, "inherited-members": True}
napoleon_use_ivar = True
napoleon_attr_annotations = False


def sidebar_from_readme(app, name, source):
    """The sidebar lists the pages that the README's "Manual" section links to, in that order."""
    if name == root_doc:
        pages = re.findall(r"\]\(([\w/-]+)\.(?:md|rst)\)", source[0].partition("\n## Manual\n")[2])
        source[0] += "\n".join(["\n```{toctree}", ":hidden:", *dict.fromkeys(pages), "```\n"])


def skip_foreign_members(app, what, name, member, skip, options):
    """Shows our own methods and properties. Fields are described in the class's docstring."""
    if what != "class" or skip:
        return None
    function = inspect.unwrap(member.fget if isinstance(member, property) else member)
    ours = callable(function) and getattr(function, "__module__", "").startswith("jaxreplay")
    return not ours or function.__name__.startswith("_")  # The latter is a field's default.


def public_signature(app, what, name, thing, options, signature, returns):
    """Hides constructors that only the library calls, private arguments, and those Flax adds."""
    if not signature:
        return None
    if re.fullmatch(r"jaxreplay\w*\.(\w+State|Ids|Server|Client)", name) or getattr(
        thing, "_is_protocol", False
    ):
        return "", None
    hidden = r"(, )?parent=<flax.*?>, name=None|, _\w+(=[^,)]*)?"
    return re.sub(r"<function (\w+).*?>", r"\1", re.sub(hidden, "", signature)), returns


def allow_plurals_of_code(app, what, name, thing, options, lines):
    """reStructuredText needs an escaped space in "`Step`s"."""
    lines[:] = [re.sub(r"(?<![\w`])(`\w+`)(?=\w)", r"\1\\ ", line) for line in lines]


def setup(app):
    app.connect("source-read", sidebar_from_readme)
    app.connect("autodoc-skip-member", skip_foreign_members)
    app.connect("autodoc-process-signature", public_signature)
    app.connect("autodoc-process-docstring", allow_plurals_of_code)
