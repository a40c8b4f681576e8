"""Saving a task's attributes and its code's state so that they come back right, or refusing to."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any, Final

from granules.model.errors import CheckpointError
from granules.node.instance import Instance
from granules.node.recovery.code_state import CodeState, Slot, describe
from granules.node.recovery.keyed import KeyedLog, TaskSaver
from granules.wire import arrays
from granules.wire.attributes import CODE, KEYED, STATE, WITHHELD, attributes, put_back, transient
from granules.wire.code import Collector
from granules.wire.credentials import secrets_in
from granules.wire.saved import Saved, Saver, load
from granules.wire.state import is_constant

SMALL: Final = 16 << 10
"""The most bytes of an attribute's pickle that a checkpoint keeps as its baseline."""


class Attributes:
    """It is made before `setup`, to know what came with the job and has no state of its own.

    `baseline` has the pickles of the values that the first `setup` left. An upgrade tells by them
    which the task has altered.
    """

    def __init__(self, instance: Instance, ctx: object, keyed: KeyedLog) -> None:
        self.instance, self.code, self.keyed = instance, CodeState(instance), keyed
        self.names = {**instance.job.names, "the task": instance.task, "ctx": ctx}
        for name, value in attributes(instance.task).items():
            if _is_constant(value) and name not in instance.class_body:
                self.names[f"the original {name}"] = value
        self.state: dict[str, Any] = {}  # during a `save` inside a round
        self.bare = False  # whether that leaves the task's own attributes out
        self.baseline: dict[str | Slot, bytes] = {}
        self.brought: list[Any] = []  # the credentials that came with the job
        self.credentials: dict[str, Any] = {}  # those that `setup` has left, by name
        self.secret: set[str | Slot] = set()  # what holds those
        self.withheld: dict[str, bytes] = {}  # the pickles of the attributes that hold one
        for key, value, probe in self._probes():
            self.brought += secrets_in(_name(key), value).values()
            for place in probe.places:
                name = f"the shared array {_digest(place)}"
                while self.names.setdefault(name, place) != place:
                    name += " again"
            if type(key) is str and (whole := arrays.locate(value, arrays.regions)):
                self.names = {f"the original {key}": whole} | self.names
        self.made: dict[str, Any] = {}  # what `setup` will make again, so others may refer to it

    def after_setup(self) -> None:
        small = {}
        for key, value, probe in self._probes():  # now, as a node may be lost before any checkpoint
            if probe.written:
                raise self._outside(key)
            if found := self._credentials(key, value):
                self.secret.add(key)
                self.credentials |= {f"the credential {path}": one for path, one in found.items()}
            if probe.size <= SMALL:
                small[key] = value
        self.made = {f"the transient {name}": value for name, value in self._split()[1].items()}
        self.made |= {f"the transient {describe(s)}": v for s, v in self.code.after_setup().items()}

        self._take_baseline(small)
        self.names |= self.credentials

    def _take_baseline(self, values: dict[str | Slot, Any]) -> None:
        """Of the code's state, it needs only what a checkpoint would hold."""
        slots = {key: value for key, value in values.items() if not isinstance(key, str)}
        changed, held = self.code.changed(slots), set[int]()
        for key, value in values.items():  # the attributes come first
            if (
                key in slots
                and key not in changed
                and (id(value) not in held or is_constant(value))
            ):
                continue
            if (data := self._pickle(value, held)) is None:
                continue
            if key not in self.secret:
                self.baseline[key] = data
            elif isinstance(key, str):
                self.withheld[key] = data

    def _credentials(self, key: str | Slot, value: Any) -> dict[str, Any]:
        """A token that `setup` has made up may be state, and is no credential."""
        return {
            path: one
            for path, one in secrets_in(_name(key), value).items()
            if not path.endswith("token") or one in self.brought or one in os.environ.values()
        }

    def _pickle(self, value: Any, held: set[int] | None = None) -> bytes | None:
        """`held` gains the ids of the value's parts."""
        with suppress(Exception):
            data, blocks = (saver := self._saver()).save(value)
            if held is not None:
                held.update(saver.memo.copy())
            return None if blocks else data
        return None

    def save(self) -> Saved:
        self.code.check()
        return self._save()

    def save_with(self, state: Any, bare: bool) -> Saved:
        self.state, self.bare = {STATE: state}, bare
        try:
            return self.save()
        finally:
            self.state, self.bare = {}, False

    def _save(self) -> Saved:
        values, apart = self._split()
        same = (n for n, data in self.withheld.items() if self._pickle(values.get(n)) == data)
        if withheld := list(same):
            values = {n: v for n, v in values.items() if n not in withheld} | {WITHHELD: withheld}
        slots = self.code.read()
        if changed := self.code.changed(slots):
            values[CODE] = changed
        exposed = not self.secret.isdisjoint([*values, *changed])
        alive = set(map(id, [*apart.values(), *self.code.transients().values()]))
        self.made = {name: value for name, value in self.made.items() if id(value) in alive}
        saver = self._saver(exposed)
        try:
            saved = saver.save(values)
            met = saver.memo.copy() if self.keyed.held else {}
            if shared := {key: value for key, value in self.keyed.held.items() if id(value) in met}:
                saved = (saver := self._saver(exposed)).save(values | {KEYED: shared})
        except Exception as error:
            culprit = next((key for key, found in self._arrays() if found is None), "(unknown)")
            advice = "make it in setup, and name it in the task's `transient`"
            if "its groups" in str(error):
                advice = "name a group in the task's `transient`, and split again in the round"
            raise CheckpointError(
                f"{_describe(culprit)} of {self.instance} cannot be pickled ({error}): "
                + ("leave that out, and make it before ctx.restore" if culprit == STATE else advice)
            ) from error
        for array in saver.arrays:
            if arrays.written_map(array) is not None or arrays.in_gang_memory(array):
                raise self._outside(self._holder(array), arrays.in_gang_memory(array))
        if self.code.keep_aliases(slots, saver):
            return self._save()
        # A transient attribute may only point into the state, which must not be lost for that.
        if state := [n for n in saver.met & self.made.keys() if self._is_state(self.made[n])]:
            for name in state:
                del self.made[name]
            return self._save()
        if saver.arrays:
            ndarray = sys.modules["numpy"].ndarray
            others = [value for value in apart.values() if isinstance(value, ndarray)]
            for pair in _views(saver.arrays, others):
                first, second = (_name(self._holder(array)) for array in pair)
                raise CheckpointError(
                    f"arrays in the attributes {first!r} and {second!r} of {self.instance} are "
                    "views of each other, and would come back apart: copy one, or name it in the "
                    "task's `transient` and make it again in `restored`"
                )
        return saved

    def restore(self, saved: Saved, bare: bool = False) -> Any:
        """Gives the state that was saved with them."""
        return self.put_back(load(saved, self.made | self.names), bare)

    def put_back(self, values: dict[str, Any], bare: bool = False) -> Any:
        now = self.now()
        self.code.restore(values.pop(CODE, {}))
        self.keyed.put_back(values.pop(KEYED, {}))
        state = values.pop(STATE, None)
        values |= {name: now[name] for name in values.pop(WITHHELD, ()) if name in now}
        if not bare:
            put_back(self.instance.task, values, now.keys() - values.keys())
        return state

    def now(self) -> dict[str, Any]:
        """The attributes that a checkpoint holds."""
        return self._split()[0]

    def _probes(self) -> Iterator[tuple[str | Slot, Any, "_Probe"]]:
        for key, value in (self._split()[0] | self.code.read()).items():
            probe = _Probe()
            with suppress(Exception):  # the first checkpoint names the attribute
                probe.measure(value)
            yield key, value, probe

    def _outside(self, key: str | Slot, zeroed: bool = False) -> CheckpointError:
        advice = "if writing a part again does no harm, name it in the task's `transient`"
        if zeroed:
            advice = "name it in `transient`, and make it again: it is then zeroed, so fill it too"
        return CheckpointError(
            f"{_describe(key)} of {self.instance} holds a writable memmap or shared array, which "
            f"a recovery would not put back: {advice}"
        )

    def _split(self) -> tuple[dict[str, Any], dict[str, Any]]:
        values = ({} if self.bare else attributes(self.instance.task)) | self.state
        left_out = transient(self.instance.task) & values.keys()
        apart = {name: values.pop(name) for name in left_out}
        return {n: v for n, v in values.items() if n not in self.instance.class_body}, apart

    def _saver(self, discreet: bool = False) -> Saver:
        kind = _Discreet if discreet else TaskSaver
        saver = kind(self.made | self.names, script=self.instance.script)
        saver.ctx = self.names["ctx"]
        return saver

    def _is_state(self, value: Any) -> bool:
        try:
            Saver(self.names).save(value)
        except Exception:
            return False
        return True

    def _arrays(self) -> Iterator[tuple[str | Slot, list[Any] | None]]:
        """Those inside each part of the state, or None for one that cannot be pickled."""
        values, apart = self._split()
        for key, value in (values | self.code.changed(self.code.read()) | apart).items():
            saver = self._saver()
            try:
                saver.save(value)
            except Exception:
                yield key, None
            else:
                yield key, saver.arrays

    def _holder(self, array: Any) -> str | Slot:
        holders = (key for key, found in self._arrays() if id(array) in map(id, found or ()))
        return next(holders, "(unknown)")


class _Discreet(TaskSaver):
    """Saves credentials by name too. That takes a call for each object, so it is not the rule."""

    def persistent_id(self, obj: Any) -> str | None:
        return self.names.get(id(obj)) if type(obj) in (str, bytes) else None


class _Probe(Collector):
    """Finds the shared memory in a value, and whether any is `written` to."""

    def __init__(self) -> None:
        sizes: list[int] = []
        super().__init__((), arrays.regions, lambda one: sizes.append(one.raw().nbytes))
        self.places: list[arrays.Place] = []
        self.written, self.sizes, self.size = False, sizes, 0

    def measure(self, value: Any) -> None:
        self.size = len(self.dumps(value)) + sum(self.sizes)

    def by_place(self, obj: Any, place: arrays.Place) -> Any:
        self.places.append(place)
        self.written |= arrays.regions[place.token].writable
        return tuple, ()

    def by_file(self, array: Any, root: Any) -> Any:
        self.written = True
        return tuple, ()


def _name(key: str | Slot) -> str:
    return key if isinstance(key, str) else key[1]


def _describe(key: str | Slot) -> str:
    if key == STATE:
        return "the state given to ctx.checkpoint"
    return f"the attribute {key!r}" if isinstance(key, str) else describe(key)


@lru_cache(1024)
def _digest(place: arrays.Place) -> str:
    """A shared array has another token in another host, so it goes by what it holds."""
    array = place.array()
    digest = hashlib.sha256(array.ravel().view("B")).hexdigest()[:24]
    return f"{array.dtype.str} {array.shape} {digest}"


def _is_constant(value: Any) -> bool:
    if isinstance(value, FunctionType):
        return value.__closure__ is None
    return isinstance(value, type | ModuleType)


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
