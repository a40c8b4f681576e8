"""Reads a deployment's TOML file into the arguments of `Runtime`."""

import os
import pkgutil
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any, Final

from granules.host.cluster.broker import anchor
from granules.model.errors import GranulesError, unknown
from granules.model.task import DatasetSpec
from granules.plugin.options import check_options
from granules.plugin.registry import Plugins
from granules.wire import datasets

KEYS: Final[dict[str, tuple[type, ...]]] = {
    "nodes": (int, list),
    "threads": (int,),
    "transport": (str,),
    "launcher": (str, dict),
    "secret_file": (str,),
    "plugins": (list,),
    "node_timeout": (int, float),
    "datasets": (dict,),
    "streams": (dict,),
}
_BACKSLASHES: Final = "; put a path that has backslashes in single quotes"


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The arguments of `Runtime`. Relative paths in the file start from its own folder."""
    try:
        options = tomllib.loads(text := Path(path).read_text(encoding="utf-8-sig"))
        for key, value in options.items():
            if key == "secret":
                raise GranulesError("keep the secret in a file of its own, named by secret_file")
            if key not in KEYS:
                raise GranulesError(unknown("key", key, KEYS))
            if key == "streams":
                options[key] = anchor(value, Path(path).absolute().parent)
            elif type(value) not in KEYS[key]:
                kinds = " or ".join(kind.__name__ for kind in KEYS[key])
                raise GranulesError(f"{key} must be of type {kinds}, not {value!r}")
        options["plugins"] = [_plugin(name) for name in options.get("plugins", ())]
        plugins, folder = Plugins(options["plugins"]), Path(path).absolute().parent
        for what in options.keys() & {"transport", "launcher"}:
            if isinstance(options[what], dict):
                options[what] = _launcher(options[what], plugins)
            else:
                plugins.find(what, options[what])
        if "secret_file" in options:
            options["secret"] = folder / os.path.expanduser(options.pop("secret_file"))
        tables = options.get("datasets", {})
        options["datasets"] = {
            name: _dataset(name, tables[name], folder, plugins, tables) for name in tables
        }
    except OSError as error:
        raise GranulesError(f"{path}: {error.strerror}") from None
    except tomllib.TOMLDecodeError as error:
        cure = _BACKSLASHES if "\\" in text else ""
        raise GranulesError(f"{path}: {error}{cure}") from None
    except (GranulesError, ValueError) as error:
        raise GranulesError(f"{path}: {error}") from None
    return options


def _plugin(name: Any) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise GranulesError(f"the plugin {name!r} cannot be loaded: {error}") from None


def _launcher(table: dict[str, Any], plugins: Plugins) -> Any:
    try:
        if not isinstance(kind := table.pop("kind", None), str):
            raise GranulesError("has no kind")
        check_options(kind, cls := plugins.load("launcher", kind), table)
        return cls(**table)
    except (GranulesError, TypeError, ValueError) as error:
        raise GranulesError(f"[launcher]: {error}") from None


def _dataset(
    name: str, table: Any, folder: Path, plugins: Plugins, names: Collection[str]
) -> DatasetSpec:
    try:
        if not isinstance(table, dict):
            raise GranulesError("must be a table")
        options = dict(table)
        for meant in {"kind", "path"} - options.keys():
            for key in options:
                if "did you mean" in (message := unknown("key", key, [meant])):
                    raise GranulesError(message)
        if not isinstance(kind := options.pop("kind", None), str):
            raise GranulesError("has no kind")
        paths = options.pop("path", [])
        paths = paths if isinstance(paths, list) else [paths]
        if not all(isinstance(path, str) for path in paths):
            raise GranulesError("path must be a string, or a list of them")
        if odd := [path for path in paths if set(path) & set("\b\t\n\f\r")]:
            raise GranulesError(f"the path {odd[0]!r} has a control character{_BACKSLASHES}")
        args = tuple(os.path.normpath(folder / os.path.expanduser(path)) for path in paths)
        cls = plugins.load("dataset", kind)
        letters = options.get("on_malformed")
        if isinstance(letters, dict):
            options["on_malformed"] = _dataset(f"{name}.on_malformed", letters, folder, plugins, ())
        kept = isinstance(letters, dict) or (isinstance(letters, str) and letters in names)
        own = options | {"on_malformed": "skip"} if kept else options
        datasets.build(kind, cls, args, own)  # which checks its options, and touches nothing
    except (GranulesError, TypeError, ValueError) as error:
        raise GranulesError(f"[datasets.{name}]: {error}") from None
    return DatasetSpec(kind, args, options)
