"""Writes the pages of this folder from the docstrings, with griffe2md. `tox -e docs` runs it."""

import builtins
import inspect
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from pkgutil import resolve_name

import attrs
import griffe
import griffe2md
import jinja2
import mdformat

from granules_plugins.hooks import granules_datasets

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
MODULES = {
    "granules": "granules",
    "operators": "granules.operators",
    "plugin": "granules.plugin",
    "testing": "granules.testing",
}
NOT_BUILT_BY_USERS = {"Calibration", "Edge", "Gang", "Job", "JobStats", "Stage", "Stream"}
NOTICE = "<!-- Generated from the docstrings by `tox -e docs`. Edit those, and not this page. -->"
DATASETS = """\
The options of each built-in kind of [`dataset(kind, ...)`](granules.md#dataset). That entry has the
options that all kinds share, and [the manual](../datasets.md) has examples."""

CONFIG = {
    "filters": ["!^_"],
    "inherited_members": False,
    "line_length": 96,
    "members_order": "source",
    "show_bases": True,
    "show_if_no_docstring": False,
    "show_root_heading": True,
    "show_signature_annotations": True,
    "summary": False,
}
# griffe2md's own templates link every type to an anchor, which only a site generator could resolve.
_ITEMS = (
    "\n\n{% for one in section.value %}- `{{ one.name }}`: {{ one.description }}\n{% endfor %}\n"
)
TEMPLATES = {
    "expression.md.jinja": "{{ expression }}",
    "docstring/parameters.md.jinja": "\n\n**Parameters**" + _ITEMS,
    "docstring/attributes.md.jinja": "\n\n**Attributes**" + _ITEMS,
}


def load() -> griffe.ModulesCollection:
    """The source of the public packages, as griffe reads it."""
    paths = [ROOT / "core", ROOT / "plugins"]
    loader = griffe.GriffeLoader(search_paths=paths, docstring_parser="google")
    for package in "granules", "granules_plugins":
        loader.load(package)
    return loader.modules_collection


def public(source: griffe.ModulesCollection, module: str) -> dict[str, griffe.Object]:
    """What a module exports, by name."""
    found = {name: source[module][name] for name in sorted(source[module].exports, key=str.lower)}
    return {name: one.final_target if one.is_alias else one for name, one in found.items()}


def datasets(source: griffe.ModulesCollection) -> dict[str, griffe.Class]:
    """The class of each built-in dataset, by its kind."""
    return {kind: source[path.replace(":", ".")] for kind, path in granules_datasets().items()}


def pages(source: griffe.ModulesCollection) -> Iterator[tuple[Path, str]]:
    """Each page's path and text. It changes `source`."""
    own = jinja2.DictLoader(TEMPLATES)
    loader = jinja2.ChoiceLoader([own, griffe2md.prepare_env().loader])
    templates = griffe2md.prepare_env(jinja2.Environment(loader=loader))

    exported = {name for module in MODULES.values() for name in source[module].exports}

    def render(one: griffe.Object, title: str, **config: object) -> str:
        context = griffe2md.prepare_context(one, CONFIG | config)
        text = templates.get_template(f"{one.kind.value}.md.jinja").render(**context)
        for name, member in one.members.items():  # griffe2md leaves the word out
            if not member.is_alias and "async" in member.labels:
                text = text.replace(f"```python\n{name}(", f"```python\nasync {name}(")
        # A base is worth naming only if a reader can look it up.
        text = re.sub(r"(?m)^Bases: (.*)", lambda found: _bases(found[1], exported), text)
        return text.replace(f"# `{one.path}", f"# `{title}")

    for page, module in MODULES.items():
        names = public(source, module)
        if module == "granules.plugin":
            names = {"hooks": source["granules.plugin.hooks"], **names}
        for one in names.values():
            _show_constructor(one)
        entries = {name: render(one, name) for name, one in names.items()}
        yield HERE / f"{page}.md", _page(f"`{module}`", source[module].docstring.value, entries)

    entries = {}
    for kind, one in datasets(source).items():
        init = one["__init__"]
        taken = [p for p in init.parameters if p.name not in ("self", "unknown")]
        call = griffe.Function(
            "dataset", parameters=griffe.Parameters(*taken), docstring=one.docstring, parent=one
        )
        # The types are left out, as `dataset` itself takes more: a dataset for `on_malformed`, say.
        text = render(call, kind, show_signature_annotations=False, line_length=84)
        entries[kind] = re.sub(r"(?m)^dataset\((\n    )?", _with_kind(kind), text, count=1)
    yield HERE / "datasets.md", _page("Dataset options", DATASETS, entries)


def _with_kind(kind: str) -> Callable[[re.Match[str]], str]:
    return lambda match: f'{match[0]}"{kind}",{match[1] or " "}'


def _bases(listed: str, exported: set[str]) -> str:
    names = re.findall(r"<code>(\w+)</code>", listed)
    shown = [f"`{name}`" for name in names if name in exported or hasattr(builtins, name)]
    return f"Bases: {', '.join(shown)}" if shown else ""


def _show_constructor(one: griffe.Object) -> None:
    """Hides a constructor that is the runtime's own, and adds one that attrs or a tuple makes."""
    if not one.is_class:
        return
    real = resolve_name(f"{one.module.path}:{one.name}")
    if one.name in NOT_BUILT_BY_USERS:
        one.members.pop("__init__", None)
    elif attrs.has(real) or issubclass(real, tuple):
        parameters = [
            griffe.Parameter(
                p.name,
                kind=griffe.ParameterKind[p.kind.name.lower()],
                default=None if p.default is p.empty else _as_source(p.default),
            )
            for p in inspect.signature(real).parameters.values()
        ]
        one["__init__"] = griffe.Function("__init__", parameters=griffe.Parameters(*parameters))


def _as_source(value: object) -> str:
    return re.sub(r"<class '(\w+)'>", r"\1", repr(value))


def _page(title: str, introduction: str, entries: dict[str, str]) -> str:
    contents = " · ".join(f"[{name}](#{name.lower()})" for name in entries)
    parts = [NOTICE, f"# {title}", introduction, contents, *entries.values()]
    return mdformat.text("\n\n".join(parts))


class _Strict(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        raise SystemExit(record.getMessage())


if __name__ == "__main__":
    logging.getLogger().addHandler(_Strict(logging.WARNING))
    for path, text in pages(load()):
        path.write_text(text, encoding="utf-8")
