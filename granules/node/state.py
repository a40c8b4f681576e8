"""Saving a task's attributes so that they come back right, or refusing to."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from granules.model.errors import CheckpointError
from granules.wire import code
from granules.wire.attributes import attributes, put_back, transient
from granules.wire.saved import Saved, Saver, load

if TYPE_CHECKING:
    from granules.node.instance import Instance


class State:
    """It is made before `setup`, to know what came with the job and has no state of its own."""

    def __init__(self, instance: Instance, classes: dict[str, Any]) -> None:
        self.instance = instance
        self.names = {**classes, "the task": instance.task, "ctx": instance.ctx}
        for name, value in attributes(instance.task).items():
            if _is_constant(value):
                self.names[f"the original {name}"] = value

    def save(self) -> Saved:
        values, apart = self._split()
        saver = Saver(self._names(apart))
        try:
            saved = saver.save(values)
        except Exception as error:
            culprit = next((name for name in values if self._arrays(name) is None), None)
            raise CheckpointError(
                f"the attribute {culprit!r} of {self.instance} cannot be pickled ({error}): make "
                "it in setup, and name it in the task's `transient`"
            ) from error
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
        now, apart = self._split()
        values = load(saved, self._names(apart))
        put_back(self.instance.task, values, now.keys() - values.keys())

    def _split(self) -> tuple[dict[str, Any], dict[str, Any]]:
        values = attributes(self.instance.task)
        left_out = transient(self.instance.task) & values.keys()
        apart = {name: values.pop(name) for name in left_out}
        return values, apart

    def _names(self, apart: dict[str, Any]) -> dict[str, Any]:
        return {**{f"the transient {name}": value for name, value in apart.items()}, **self.names}

    def _arrays(self, name: str) -> list[Any] | None:
        """Those inside one attribute, or None if it cannot be pickled."""
        saver = Saver(self.names)
        try:
            saver.save(attributes(self.instance.task)[name])
        except Exception:
            return None
        return saver.arrays

    def _holder(self, array: Any) -> str:
        names = attributes(self.instance.task)
        return next((n for n in names if id(array) in map(id, self._arrays(n) or ())), "(unknown)")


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
