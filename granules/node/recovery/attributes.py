"""Saving a task's attributes so that they come back right, or refusing to."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

from granules.model.errors import CheckpointError
from granules.node.instance import Instance
from granules.wire import code
from granules.wire.attributes import attributes, put_back, transient
from granules.wire.saved import Saved, Saver, load


class Attributes:
    """It is made before `setup`, to know what came with the job and has no state of its own."""

    def __init__(self, instance: Instance, ctx: object) -> None:
        self.instance = instance
        self.names = {**instance.job.names, "the task": instance.task, "ctx": ctx}
        for name, value in attributes(instance.task).items():
            if _is_constant(value):
                self.names[f"the original {name}"] = value
        if shared := {token.hex(): array for token, array in list(code.arrays.items())}:
            saver = Saver({**shared, **self.names})
            with suppress(Exception):  # the first checkpoint names the attribute
                saver.save(self._split()[0])
            for token in saver.met & shared.keys():
                self.names[f"the shared array {_digest(token)}"] = shared[token]
        self.made: dict[str, Any] = {}  # what `setup` will make again, so others may refer to it

    def after_setup(self) -> None:
        self.made = {f"the transient {name}": value for name, value in self._split()[1].items()}

    def save(self) -> Saved:
        values, apart = self._split()
        alive = set(map(id, apart.values()))
        self.made = {name: value for name, value in self.made.items() if id(value) in alive}
        saver = Saver(self.made | self.names)
        try:
            saved = saver.save(values)
        except Exception as error:
            culprit = next((name for name in values if self._arrays(name) is None), None)
            raise CheckpointError(
                f"the attribute {culprit!r} of {self.instance} cannot be pickled ({error}): make "
                "it in setup, and name it in the task's `transient`"
            ) from error
        # A transient attribute may only point into the state, which must not be lost for that.
        if state := [n for n in saver.met & self.made.keys() if self._is_state(self.made[n])]:
            for name in state:
                del self.made[name]
            return self.save()
        if saver.arrays:
            ndarray = sys.modules["numpy"].ndarray
            others = [value for value in apart.values() if isinstance(value, ndarray)]
            for pair in _views(saver.arrays, others):
                first, second = (self._holder(array) for array in pair)
                raise CheckpointError(
                    f"arrays in the attributes {first!r} and {second!r} of {self.instance} are "
                    "views of each other, and would come back apart: copy one, or name it in the "
                    "task's `transient` and make it again in `restored`"
                )
        return saved

    def restore(self, saved: Saved) -> None:
        now, values = self._split()[0], load(saved, self.made | self.names)
        put_back(self.instance.task, values, now.keys() - values.keys())

    def _split(self) -> tuple[dict[str, Any], dict[str, Any]]:
        values = attributes(self.instance.task)
        left_out = transient(self.instance.task) & values.keys()
        apart = {name: values.pop(name) for name in left_out}
        return values, apart

    def _is_state(self, value: Any) -> bool:
        try:
            Saver(self.names).save(value)
        except Exception:
            return False
        return True

    def _arrays(self, name: str) -> list[Any] | None:
        """Those inside one attribute, or None if it cannot be pickled."""
        saver = Saver(self.made | self.names)
        try:
            saver.save(attributes(self.instance.task)[name])
        except Exception:
            return None
        return saver.arrays

    def _holder(self, array: Any) -> str:
        names = attributes(self.instance.task)
        return next((n for n in names if id(array) in map(id, self._arrays(n) or ())), "(unknown)")


@lru_cache(64)
def _digest(token: str) -> str:
    """A shared array has another token in another host, so it goes by what it holds."""
    array = code.arrays[bytes.fromhex(token)]
    digest = hashlib.sha256(array.reshape(-1).view("B")).hexdigest()[:24]
    return f"{array.dtype.str} {array.shape} {digest}"


def _is_constant(value: Any) -> bool:
    if isinstance(value, FunctionType):
        return value.__closure__ is None
    return isinstance(value, type | ModuleType) or id(value) in map(id, list(code.arrays.values()))


def _views(saved: list[Any], others: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Pairs that share memory which can be written, and of which at least one is saved."""
    import numpy

    is_saved = set(map(id, saved))
    spans = []
    for array in {id(array): array for array in saved + others if array.size}.values():
        reach = [
            (size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)
        ]
        start = array.__array_interface__["data"][0] + sum(min(step, 0) for step in reach)
        spans.append((start, start + sum(map(abs, reach)) + array.itemsize, array))
    open_spans: list[tuple[int, int, Any]] = []
    for span in sorted(spans, key=lambda span: span[0]):
        open_spans = [earlier for earlier in open_spans if earlier[1] > span[0]]
        for _, _, earlier in open_spans:
            pair = earlier, span[2]
            matters = any(a.flags.writeable for a in pair) and not is_saved.isdisjoint(
                map(id, pair)
            )
            if matters and numpy.shares_memory(*pair):
                yield pair
        open_spans.append(span)
