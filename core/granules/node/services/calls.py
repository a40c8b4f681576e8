"""Calls from the host: of an instance's method, between its rounds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from granules.kernel.state import TERMINATE
from granules.model.errors import GranulesError
from granules.node.instance import Instance, Scope
from granules.node.links import Links
from granules.node.services.console import Console
from granules.node.services.process import end_if_child
from granules.wire.codec import attach, decode, encode
from granules.wire.protocol import frames
from granules.wire.protocol.failure import describe
from granules.wire.protocol.frames import ANSWER, HOST, Frame


def answer(console: Console, ticket: int, call: Callable[[], Any], *place: Any) -> None:
    """Runs `call` without the lock, which the caller holds, and tells the host how it went."""
    result: Any
    links = console.links
    links.lock.release()
    try:
        succeeded, (result, _, buffers) = True, encode(call())
        end_if_child(console.pid)
    except BaseException as error:
        end_if_child(console.pid, error)
        succeeded, result, buffers = False, describe(error, *place), ()
    console.flush()
    links.lock.acquire()
    links.flush()
    links.post(HOST, (ANSWER, ticket, succeeded, result), buffers)


def serve(instance: Instance, console: Console) -> None:
    """Answers the calls that wait for an instance now."""
    for _ in range(len(instance.calls)):
        ticket, method, arguments = instance.calls.pop(0)
        instance.meter.call, instance.meter.called = method, instance.links.clock()
        answer(
            console,
            ticket,
            lambda: invoke(getattr(instance.task, method), decode(arguments)),  # noqa: B023
            f"{method}() of {instance}",
            instance.plan.name,
            instance.index,
        )
    instance.meter.call = None


def refuse(instance: Instance) -> None:
    while instance.calls:
        why = ", as its job has: job.result() gives the cause" * instance.job.cancelled
        error = GranulesError(f"{instance} has ended{why}")
        failure = describe(error, "the call", instance.plan.name, instance.index)
        instance.links.post(HOST, (ANSWER, instance.calls.pop(0)[0], False, failure))


def invoke(function: Callable[..., Any], arguments: Any) -> Any:
    """`arguments` is a tuple, or a list of that and the keywords: a tuple alone travels faster."""
    if type(arguments) is tuple:
        return function(*arguments)
    return function(*arguments[0], **arguments[1])


class Calls:
    def __init__(self, links: Links, jobs: Mapping[int, Scope], console: Console) -> None:
        self.links, self.jobs, self.console = links, jobs, console
        links.on(frames.CALL, self._on_call)
        links.on(frames.WAKE, self._on_wake)

    def _on_call(self, frame: Frame, buffers: Sequence[Any]) -> None:
        _, ticket, id, stage, index, method, arguments = frame
        if (job := self.jobs.get(id)) is not None:  # else the host has given the call up
            instance = job.members(stage)[index]
            instance.calls.append((ticket, method, attach(arguments, buffers)))
            if instance.life.state is TERMINATE:
                refuse(instance)
            instance.review()

    def _on_wake(self, frame: Frame, _: Sequence[Any]) -> None:
        _, id, stage, index = frame
        if (job := self.jobs.get(id)) is not None:
            instances = job.members(stage)
            for instance in instances.values() if index is None else [instances[index]]:
                instance.life.wake()
                instance.review()
