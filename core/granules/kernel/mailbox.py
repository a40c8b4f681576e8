"""What waits for one instance, and what may still come."""

from typing import Any, TypeAlias

from granules.kernel.credit import UNBOUNDED, Inlet

Taken: TypeAlias = list[tuple[Inlet, int, list[Any]]]
"""The entries of messages by inlet, each run with the sequence number of its first."""


class Mailbox:
    """An instance's inlets, and counts of its datasets.

    `fresh` says that something has arrived, ended or been taken since the last round began. Data
    makes a task due only while that holds, so a task that leaves its data alone does not spin.
    """

    __slots__ = (
        "active", "dealt", "dry", "fresh", "hand", "heavy", "inlets", "lacking", "live", "open",
        "outer", "owed", "stocked", "took", "unsettled", "whole",
    )  # fmt: skip

    def __init__(self) -> None:
        self.inlets: list[Inlet] = []  # in sender order
        self.active: dict[Inlet, None] = {}  # those with messages, longest waiting first
        self.open = 0  # senders that have not ended
        self.outer = 0  # of those, the ones outside its cycle
        self.lacking = 0  # open senders with nothing waiting
        self.stocked = 0  # datasets that may have records now
        self.live = 0  # inputs from outside the graph that may have more later
        self.dry = 0  # of those, the datasets that have nothing now
        self.fresh = True
        self.took = False  # whether the round has taken anything
        self.whole = False  # whether a round takes one message from each sender
        self.hand: Taken = []  # those messages, during such a round
        self.dealt = 0
        self.owed: list[Inlet] = []  # to be given credit now
        self.unsettled: list[Inlet] = []  # to be given credit when the work in hand is done
        self.heavy: set[Inlet] = set()  # whose senders may be waiting for room

    def add(self, inlet: Inlet) -> None:
        self.inlets.append(inlet)
        self.open += 1
        self.outer += not inlet.inner
        self.lacking += 1

    def input_changed(
        self, stocked: int = 0, live: int = 0, dry: int = 0, news: bool = False, took: bool = False
    ) -> None:
        """Adds to the counts of datasets. One may have been given records, or been read."""
        self.stocked += stocked
        self.live += live
        self.dry += dry
        self.fresh |= news or took
        self.took |= took

    def holds_sender(self) -> bool:
        return any(inlet.is_full() for inlet in self.active)

    def put_back(self, inlet: Inlet, values: list[Any]) -> None:
        """Queues again the last that were taken. Their credit has gone."""
        if not inlet.batches:
            self.active[inlet] = None
            self.lacking -= not inlet.ended
        inlet.batches.appendleft((values, 0))
        inlet.sequence -= len(values) // inlet.width

    def restore(
        self, inlet: Inlet, sequence: int, finals: int, waiting: list[Any], ended: bool
    ) -> None:
        """Puts an inlet back as a checkpoint had it."""
        inlet.count = inlet.sequence = sequence
        inlet.finals = finals
        if waiting:
            self.put(inlet, waiting, 0)
        if ended:
            self.end(inlet)
        inlet.earlier = inlet.count

    def put(self, inlet: Inlet, values: list[Any], size: int) -> bool:
        """Queues a batch. False means that the inlet's backlog was already past its limit."""
        batches = inlet.batches
        if not batches:
            self.active[inlet] = None
            self.lacking -= 1
        elif inlet.arrived - inlet.taken > inlet.limit:
            return False
        batches.append((values, size))
        inlet.arrived += size
        inlet.count += len(values) // inlet.width
        self.fresh = True
        if self.whole and inlet.arrived - inlet.returned >= 2 * inlet.threshold:
            self.heavy.add(inlet)
        return True

    def end(self, inlet: Inlet) -> None:
        if inlet.ended:  # a checkpoint had it so
            return
        inlet.ended = self.fresh = True
        self.open -= 1
        self.outer -= not inlet.inner
        if not inlet.batches:
            self.lacking -= 1

    def set_whole(self, whole: bool) -> None:
        self.whole = whole
        self.heavy = set(self.active) if whole else set()

    def take(self, edge: str | None, limit: int | None) -> Taken:
        """Takes what waits on one edge or on all. With a limit, senders take turns."""
        most = UNBOUNDED if limit is None else limit
        if self.whole:
            return self._take_from_hand(edge, most)
        taken = []
        for inlet in self.active:
            if not most:
                break
            if edge is None or inlet.edge == edge:
                first = inlet.sequence
                values = inlet.take(most)
                most -= len(values) // inlet.width
                taken.append((inlet, first, values))
        self._note(taken)
        return taken

    def take_lone(self) -> tuple[Inlet, list[Any]] | None:
        """As `take` with no edge or limit, in a third of its time, where just one batch waits."""
        if len(self.active) != 1 or self.whole:
            return None
        (inlet,) = self.active
        if len(inlet.batches) != 1 or inlet.prompt:
            return None
        values, size = inlet.batches.pop()
        inlet.sequence += len(values) // inlet.width
        inlet.taken = taken = inlet.taken + size
        self.active.clear()
        self.fresh = self.took = True
        if not inlet.ended:
            self.lacking += 1
        if taken - inlet.returned >= inlet.threshold:
            inlet.returned = taken
            self.owed.append(inlet)
        return inlet, values

    def deal(self) -> None:
        """Moves one message from each sender into the hand of the round that starts."""
        self.hand = [(i, i.sequence, i.take(1)) for i in self.inlets if i.batches]
        self.dealt = len(self.hand)
        self._note(self.hand)

    def clear_hand(self) -> None:
        """A round has ended. If it chose among its messages, the rest stay queued.

        One that took none ran for their arrival alone, and has used them up.
        """
        hand, self.hand = self.hand, []
        for inlet, _, values in hand:
            if len(hand) == self.dealt:
                inlet.unread += 1
            else:
                self.put_back(inlet, values)

    def prepay(self) -> None:
        """Frees the senders of a task that lacks a message: its sender may be waiting on them."""
        for inlet in self.heavy:
            if inlet.repay(inlet.arrived):
                self.owed.append(inlet)
        self.heavy.clear()

    def settle(self) -> None:
        """The work in hand is done, so prompt inlets owe their credit."""
        for inlet in self.unsettled:
            if inlet.repay(inlet.taken):
                self.owed.append(inlet)
        self.unsettled.clear()

    def _note(self, taken: Taken) -> None:
        active = self.active
        for inlet, _, values in taken:
            self.fresh = self.took = True
            del active[inlet]
            if inlet.batches:
                active[inlet] = None
            elif not inlet.ended:
                self.lacking += 1
            if inlet.prompt and len(values) == inlet.width:
                self.unsettled.append(inlet)
            elif inlet.taken - inlet.returned >= inlet.threshold:
                inlet.returned = inlet.taken
                self.owed.append(inlet)
            elif inlet.prompt:
                self.unsettled.append(inlet)

    def _take_from_hand(self, edge: str | None, most: int) -> Taken:
        taken: Taken = []
        left: Taken = []
        for run in self.hand:
            wanted = len(taken) < most and (edge is None or run[0].edge == edge)
            (taken if wanted else left).append(run)
        self.hand = left
        return taken
