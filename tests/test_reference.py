"""Every public name has a docstring, and docs/reference says what the docstrings say."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import griffe
import pytest

GENERATE = Path(__file__).resolve().parents[1] / "docs" / "reference" / "generate.py"
reference = SimpleNamespace(**runpy.run_path(str(GENERATE)))


@pytest.fixture(scope="module")
def source():
    return reference.load()


def listed(one):
    """The names that its docstring explains under Args or Attributes."""
    sections = one.docstring.parsed if one.docstring else []
    lists = [part.value for part in sections if part.kind.value in ("parameters", "attributes")]
    return {item.name.lstrip("*") for items in lists for item in items if item.description}


def undocumented(one):
    """A member that overrides another may rely on that one's docstring."""
    if not one.docstring:
        yield one.path
    if not one.is_class and not one.is_module:
        return
    owners = [one, *one.mro()] if one.is_class else [one]
    explained = {name for owner in owners for name in listed(owner)}
    members = [member for owner in owners for member in owner.members.values()]
    members = [member for member in members if not member.is_alias]
    explained |= {member.name for member in members if member.docstring}
    for member in members:
        if member.name.startswith(("_", "test_")):  # a test's name is its sentence
            continue
        if member.is_class:
            yield from undocumented(member)
        elif member.name not in explained:
            yield member.path


@pytest.mark.parametrize("module", reference.MODULES.values())
def test_every_public_name_method_and_field_has_a_docstring(source, module):
    names = reference.public(source, module).values()
    assert [path for one in names for path in undocumented(one)] == []


def test_a_missing_docstring_is_found():
    code = '''
    class Some:
        """Text.

        Attributes:
            told: Text.
        """
        told: int
        field: int
        def __init__(self): self.own = self._hidden = 1
        def method(self): ...
        @property
        def value(self): ...
    '''
    with griffe.temporary_visited_module(code, docstring_parser="google") as module:
        found = {path.rpartition(".")[2] for path in undocumented(module["Some"])}
    assert found == {"field", "own", "method", "value"}


def test_every_option_of_a_dataset_is_explained(source):
    for kind, one in reference.datasets(source).items():
        options = {parameter.name for parameter in one["__init__"].parameters}
        assert listed(one) == options - {"self", "unknown"}, kind


def test_the_reference_is_current_and_builds_without_warnings(caplog):
    pages = reference.pages(reference.load())
    stale = [path.name for path, text in pages if path.read_text(encoding="utf-8") != text]
    assert stale == [], "run `tox -e docs`"
    assert caplog.messages == []
