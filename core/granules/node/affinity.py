"""Finding whether a task holds something that may work only on the thread that made it.

A SQLite connection does, and so does whatever keeps its own in a `threading.local`. What they have
in common is that they cannot be pickled, which can be asked without copying anything.
"""

import gc
from itertools import islice
from types import FunctionType, GeneratorType, ModuleType
from typing import Any, Final

_MOST: Final = 500  # objects looked at, nearest first
_WIDEST: Final = 32  # of one collection
_DATA: Final = frozenset({bool, bytes, complex, float, int, str, type(None)})
_COLLECTIONS: Final = (list, tuple, set, frozenset)
_OPAQUE: Final = (type, ModuleType, FunctionType, GeneratorType, memoryview)
_FREE: Final = {"BufferedReader", "BufferedWriter", "RLock", "TextIOWrapper", "lock", "socket"}


def is_thread_bound(task: object, ctx: object) -> bool:
    seen, todo = {id(task), id(ctx)}, [task]
    for value in islice(todo, _MOST):
        kind: Any = type(value)
        if isinstance(value, _OPAQUE) or kind.__name__ in _FREE:
            continue
        if isinstance(value, dict):
            inside = list(islice(dict.values(value), _MOST))
        elif isinstance(value, _COLLECTIONS):
            inside = list(islice(value, _WIDEST))
        elif _cannot_be_pickled(value):
            return True
        else:
            inside = gc.get_referents(value)[:_MOST]
        for item in inside:
            if type(item) not in _DATA and id(item) not in seen:
                seen.add(id(item))
                todo.append(item)
    return False


def _cannot_be_pickled(value: object) -> bool:
    """A class with a recipe of its own is not asked, as that might copy much."""
    names = "__reduce_ex__", "__reduce__", "__getstate__"
    if any(getattr(type(value), name) is not getattr(object, name) for name in names):
        return False
    try:
        value.__reduce_ex__(4)
    except Exception:
        return True
    return False
