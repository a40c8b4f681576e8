"""The rules of the source's shape that import-linter cannot hold."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

ROOT = Path(__file__).resolve().parents[1]
TREES = {
    file.relative_to(ROOT): ast.parse(file.read_text())
    for folder in ("core", "transports", "plugins", "apps")
    for file in (ROOT / folder).rglob("*.py")
}
KERNEL_OBJECTS = {
    "ballot", "barrier", "box", "census", "cycle", "grid", "inlet", "life", "outlet", "port",
}  # fmt: skip
FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
# The standard library has no public parser of patterns, and no other reads them just as `re` does.
IMPORTED = {("apps/granules_apps/grep/pattern.py", "re"): {"_compiler", "_parser"}}
# A script that runs beside each command of `granules exec`, with the standard library alone.
REAPER = "apps/granules_apps/execute/reaper.py"
OTHERS = {
    "_buffer",
    "_asdict",
    "_current_frames",
    "_getframe",
    "_data",
    "_exit",
    "_fd",  # `SharedMemory` has no public descriptor
    "_fields",
    "_is_owned",
    "_make",
    "_replace",
}


def attributes(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]


def is_probe(node):
    return isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr")


def test_no_modules_import_each_other_in_a_circle():
    packages = "granules", "granules_transports", "granules_plugins", "granules_apps"
    graph = grimp.build_graph(*packages, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(TREES)


def test_only_the_kernel_assigns_its_fields():
    assigned = [
        f"{path}:{node.lineno}"
        for path, tree in TREES.items()
        if path.parts[0] == "core" and path.parts[2] != "kernel"
        for node in attributes(tree)
        if isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value).rpartition(".")[2] in KERNEL_OBJECTS
    ]
    assert assigned == []


def test_no_file_reads_the_underscore_names_of_another():
    foreign = []
    for path, tree in TREES.items():
        own = {node.attr for node in attributes(tree) if isinstance(node.ctx, ast.Store)}
        own |= {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        own |= {node.name for node in ast.walk(tree) if isinstance(node, FUNCTIONS)}
        used = {node.attr for node in attributes(tree)} - own - OTHERS
        if "kafka" in path.parts:  # confluent-kafka documents its own error codes as `_TIMED_OUT`
            used = {name for name in used if not name.isupper()}
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        for node in imports:
            allowed = IMPORTED.get((path.as_posix(), node.module), set())
            used |= {alias.name for alias in node.names} - allowed
        foreign += [f"{path}: {name}" for name in used if name[0] == "_" and name[-2:] != "__"]
    assert foreign == []


def test_each_file_says_what_it_is_for_and_no_folder_is_crowded():
    assert [path for path, tree in TREES.items() if not ast.get_docstring(tree)] == []
    sizes = Counter(path.parent for path in TREES if path.name != "__init__.py")
    assert {folder: size for folder, size in sizes.items() if size > 17} == {}


def test_only_the_system_layer_tests_the_platform():
    signs = re.compile(
        r"sys\.platform|os\.name$|os\.uname|platform\.(system|machine)$"
        r"|(has|get)attr\((errno|mmap|os|select|signal|socket|time),"
        r"|(import|from) (fcntl|msvcrt|resource|termios|_winapi)\b"
        r"|from (sys import .*platform|os import .*\bname\b)"
    )
    found = [
        f"{path}:{node.lineno}"
        for path, tree in TREES.items()
        if not path.is_relative_to("core/granules/plugin/system") and path.as_posix() != REAPER
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom) or is_probe(node)
        if signs.match(ast.unparse(node))
    ]
    assert found == []
