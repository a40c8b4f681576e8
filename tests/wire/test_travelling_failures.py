import threading

import pytest

from granules import TaskError
from granules.wire.protocol import frames
from granules.wire.protocol.failure import describe, revive


def travel(error):
    try:
        raise error
    except BaseException as caught:
        failure = describe(caught, "round 3 of count[1]", "count", 1, 3)
    return revive(frames.unpack(frames.pack(failure)))


def test_a_failure_carries_its_place_traceback_and_cause():
    error = travel(KeyError("word"))
    assert type(error) is TaskError
    assert str(error) == "round 3 of count[1] raised KeyError: 'word'"
    assert (error.stage, error.index, error.round) == ("count", 1, 3)
    assert "raise error" in error.traceback
    assert (type(error.__cause__), error.__cause__.args) == (KeyError, ("word",))


def test_an_exception_of_a_local_class_keeps_that_class():
    class Local(Exception):
        pass

    assert type(travel(Local()).__cause__) is Local


class FailsToLoad(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what} {why}")


class FailsToDump(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what} {why}")
        self.lock = threading.Lock()


class LoadsAsText(FailsToLoad):
    def __reduce__(self):
        return str, self.args


@pytest.mark.parametrize("kind", [FailsToLoad, FailsToDump, LoadsAsText])
def test_an_exception_that_cannot_travel_arrives_as_text(kind):
    error = travel(kind("disk", "full"))
    assert error.__cause__ is None
    assert str(error).endswith(f"raised {kind.__name__}: disk full")
    assert f"{kind.__name__}: disk full" in error.traceback


def test_an_exception_that_cannot_be_printed_is_still_named():
    class Mute(Exception):
        def __str__(self):
            raise RuntimeError

    assert str(travel(Mute())).endswith("raised Mute")


def test_the_traceback_shows_the_chain_of_causes():
    outer = ValueError("outer")
    outer.__cause__ = OSError("the root of it")
    assert "OSError: the root of it" in travel(outer).traceback
