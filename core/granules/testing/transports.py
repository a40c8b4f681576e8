"""The conformance suite of transports."""

import gc
import threading
from collections.abc import Callable, Hashable, Sequence
from random import Random
from time import monotonic, sleep
from typing import Any, ClassVar, Final, TypeAlias

from granules.plugin import Arrival, Segment, Transport
from granules.testing.checks import Background, held, require, require_freed, skip
from granules.testing.ranks import FOREVER, Ranks

Message: TypeAlias = tuple[bytes, Sequence[Any]]

MIB: Final = 1 << 20
SIZES: Final = [0, 1, 7, 8, 9, 100, *(2**n + d for n in (12, 16, 17, 20) for d in (-1, 0, 1))]


class TransportSuite:
    """Checks a transport against the contract of `granules.plugin.Transport`.

    Name the class, which is built from a rank and what its `prepare` gives:

        class TestPigeon(TransportSuite):
            transport = PigeonTransport
    """

    transport: ClassVar[type[Transport]]
    """The class to check."""

    patience: ClassVar[float] = 30.0
    """The seconds after which what has not happened is taken never to happen."""

    def setup_method(self) -> None:
        """Makes two ranks. pytest calls it before each test."""
        self.ranks = Ranks(self.transport, self.patience)
        self.a, self.b = self.ranks.add(0), self.ranks.add(1)
        self.noise = Random(0).randbytes
        self.sleepers: list[Background[Any]] = []
        self.over = False

    def teardown_method(self) -> None:
        """Closes every rank. pytest calls it after each test."""
        self.over = True
        for sleeper in self.sleepers:  # `close` must not overlap a `wait`
            for end in self.ranks.ends.values():
                end.wake()
            sleeper.thread.join(1)
        self.ranks.close_all()

    def test_frames_of_any_size_arrive_whole_and_in_order(self) -> None:
        self._deliver([(self.noise(size), ()) for size in [*SIZES, 24 * MIB + 3, *SIZES]])

    def test_buffers_of_any_size_arrive_whole_and_in_order(self) -> None:
        sizes = [*SIZES, 40 * MIB + 3, *SIZES]
        self._deliver([(b"%d" % size, [self.noise(size)]) for size in sizes])

    def test_a_frame_may_have_thousands_of_buffers(self) -> None:
        shapes = [SIZES, [0, 0], [n % 50 for n in range(2500)], [4000] * 1100]
        self._deliver([(b"many", [self.noise(size) for size in sizes]) for sizes in shapes])

    def test_a_buffer_may_be_any_flat_run_of_bytes(self) -> None:
        import numpy

        for size in (100, MIB):
            data = self.noise(size)
            kinds = [data, bytearray(data), memoryview(data)[3:], numpy.frombuffer(data, "B")]
            self._deliver([(b"each", [kind]) for kind in kinds] + [(b"all", kinds)])

    def test_buffers_are_captured_when_sent(self) -> None:
        sent: list[Message] = []
        for size in [10, 50_000, *[MIB] * 20, 10]:  # the later ones may have to wait their turn
            buffer = bytearray(self.noise(size))
            sent.append((b"frame", [bytes(buffer)]))
            self.a.send(1, b"frame", [buffer])
            buffer[:] = bytes(size)
        _compare(self.ranks.take(1, len(sent)), 0, sent)

    def test_buffers_are_writable_and_the_receivers_own(self) -> None:
        for size in (1, 50_000, 2 * MIB):
            data = self.noise(size)
            source = bytearray(data)
            ((_, _, (first, second)),) = self._deliver([(b"twice", [source, source])])
            require(not memoryview(first).readonly, f"a buffer of {size} bytes is read-only")
            memoryview(first)[:] = bytes(byte ^ 1 for byte in data[:1]) * size
            require(source == data, "writing to a received buffer changed the sender's")
            require(bytes(second) == data, "writing to a received buffer changed another")

    def test_kept_buffers_are_never_overwritten_and_never_stall_the_sender(self) -> None:
        kept = []
        for number in range(60):
            data = self.noise([300, 60_000, MIB][number % 3])
            buffer = self._deliver([(b"keep", [data])])[0][2][0]
            if number % 4:  # a view is all that an array holds on to
                kept.append((memoryview(buffer)[1:], data[1:]))
        require(all(bytes(view) == data for view, data in kept), "a kept buffer was overwritten")
        self.ranks.close_all()
        gc.collect()
        require(all(bytes(view) == data for view, data in kept), "a kept buffer changed at close")

    def test_a_segment_arrives_with_its_bytes_and_outlives_the_senders_hold(self) -> None:
        for size in (1, 3 * MIB + 1):
            data, segment = self.noise(size), Segment.create(size)
            segment[:] = data
            self.a.send(1, b"alone", [segment])
            self.a.send(1, b"among others", [b"x", segment])
            del segment
            _compare(
                self.ranks.take(1, 2), 0, [(b"alone", [data]), (b"among others", [b"x", data])]
            )

    def test_ranks_that_claim_a_board_get_a_segment_as_the_same_memory(self) -> None:
        board = self.transport.board(self.a.address)
        require(isinstance(board, Hashable), "board must give a value that can be hashed")
        if board is None or board != self.transport.board(self.b.address):
            skip("the transport's ranks share no board")
        segment = Segment.create(MIB)
        ((_, _, (arrived,)),) = self._deliver([(b"board", [segment])])
        require(
            isinstance(arrived, Segment), "ranks claim a board, but a segment arrives as a copy"
        )
        segment[0], arrived[-1] = 1, 2
        require((arrived[0], segment[-1]) == (1, 2), "ranks claim a board, but share no memory")

    def test_send_never_waits_for_the_receiver(self) -> None:
        block = self.noise(MIB)
        sent: list[Message] = [(b"%0100d" % n, () if n % 500 else [block]) for n in range(20_000)]
        self._returns(lambda: _send(self.a, 1, sent), "send waited for a peer that was not polling")
        _compare(self.ranks.take(1, len(sent)), 0, sent)

    def test_each_pair_of_ranks_keeps_its_own_order(self) -> None:
        ends = [self.a, self.b, self.ranks.add(2), self.ranks.add(70_000)]
        random = Random(1)
        sent: dict[tuple[int, int], list[Message]] = {}
        for _ in range(1000):
            source, target = random.sample(ends, 2)
            buffers = [self.noise(200_000)] if random.random() < 0.05 else []
            message = (self.noise(random.randrange(3000)), buffers)
            sent.setdefault((source.rank, target.rank), []).append(message)
            source.send(target.rank, *message)
            if random.random() < 0.1:
                self.ranks.poll()
        for end in ends:
            mine = {source: run for (source, target), run in sent.items() if target == end.rank}
            arrivals = self.ranks.take(end.rank, sum(map(len, mine.values())))
            for rank, run in mine.items():
                _compare([arrival for arrival in arrivals if arrival[0] == rank], rank, run)
            require(not self.ranks.rest(end.rank), "more arrived than was sent")

    def test_frames_may_come_from_a_peer_whose_address_is_not_known_yet(self) -> None:
        late = self.ranks.add(2, known=False)
        late.send(0, b"hello")
        _compare(self.ranks.take(0, 1), 2, [(b"hello", ())])
        self.a.connect(2, late.address)
        self.a.send(2, b"welcome")
        _compare(self.ranks.take(2, 1), 0, [(b"welcome", ())])

    def test_an_empty_poll_does_not_wait(self) -> None:
        self._deliver([(b"link", ())])
        found = self._returns(lambda: any(self.b.poll() for _ in range(50_000)), "poll waits")
        require(not found, "poll gave something that was not sent")

    def test_an_idle_wait_sleeps_until_its_time_is_up(self) -> None:
        self._deliver([(b"link", ())])
        self.b.wake()

        def count() -> int:
            calls, end = 0, monotonic() + 0.2
            while monotonic() < end:
                self.b.wait(0.05)
                self.b.poll()
                calls += 1
            self.b.wait(0)
            return calls

        calls = self._returns(count, "wait outlasted its timeout")
        require(calls < 50, f"wait does not sleep: it returned {calls} times in 0.2 s")

    def test_wake_ends_the_next_wait(self) -> None:
        for times in (1, 1, 5000):

            def wake_then_wait(times: int = times) -> None:
                for _ in range(times):
                    self.a.wake()
                sleep(0.005)
                self.a.poll()
                self.a.wait(None)

            self._returns(wake_then_wait, "a wake that came before the wait was lost")

    def test_no_wake_from_another_thread_is_lost(self) -> None:
        asked, answered = threading.Event(), threading.Semaphore(0)

        def answer() -> None:
            while not self.over:
                self.a.wait(None)
                if asked.is_set():
                    asked.clear()
                    answered.release()

        self._start(answer)
        for number in range(300):
            if number % 50 == 0:
                sleep(0.005)
            asked.set()
            self.a.wake()
            require(answered.acquire(timeout=self.patience), "wake did not end the wait")

    def test_ranks_that_sleep_between_frames_miss_none(self) -> None:
        sent = self._rally()

        def answer() -> None:
            for _ in sent:
                ((_, frame, buffers),) = self._sleep_for(self.b)
                self.b.send(0, frame or b"", buffers)
            self._sleep_for(self.b)  # its last answer may still need moving on

        self._start(answer)
        self._returns(lambda: self._serve(1, sent), "a frame did not end a wait")

    def test_one_thread_may_wait_while_another_sends_and_polls(self) -> None:
        lock, inbox = threading.Lock(), self.ranks.inboxes[0]
        del self.ranks.ends[0]  # so that only the two threads below poll it

        def stand_by() -> None:
            while not self.over:
                with lock:
                    inbox.extend(self.a.poll())
                self.a.wait(FOREVER)

        sleeper = self._start(stand_by)
        try:
            sent = self._rally()
            for number, message in enumerate(sent):
                with lock:
                    self.a.send(1, *message)
                    if number % 2:
                        inbox.extend(self.a.poll())
                _compare(self.ranks.take(1, 1), 0, [message])
                self.b.send(0, *message)
                _compare(self.ranks.take(0, 1), 1, [message])
        finally:
            self.ranks.ends[0], self.over = self.a, True
            self.a.wake()
        sleeper.result(self.patience, "wake did not end the wait")

    def test_a_peer_that_has_sent_is_reported_once_when_it_closes(self) -> None:
        self._deliver([(b"link", ())])
        sent: list[Message] = [(b"%d" % n, [bytes(n * 1000)]) for n in range(100)]
        _send(self.a, 1, sent)
        self.ranks.close(0)
        inbox = self.ranks.inboxes[1]
        self.ranks.until(lambda: any(a[1] is None for a in inbox), "the loss was not reported")
        *arrivals, last = self.ranks.rest(1)
        require(last[:2] == (0, None), "a frame came after the report of its sender's loss")
        require(all(a[1] is not None for a in arrivals), "the loss was reported twice")
        _compare(arrivals, 0, sent[: len(arrivals)])

    def test_the_loss_of_a_peer_that_was_sent_to_ends_a_wait(self) -> None:
        self._deliver([(b"link", ())])
        sleeper = self._start(lambda: self._sleep_for(self.a))
        sleep(0.02)
        self.ranks.close(1)
        _lost(sleeper.result(self.patience, "the loss did not end the wait"), 1)

    def test_a_peer_that_closed_before_the_first_send_is_reported(self) -> None:
        self.ranks.close(1)
        self.a.send(1, b"too late")
        _lost(self.ranks.take(0, 1) + self.ranks.rest(0), 1)

    def test_what_is_sent_to_a_lost_peer_is_dropped_and_other_links_go_on(self) -> None:
        other = self.ranks.add(2)
        self._deliver([(b"link", ())])
        self.b.send(0, b"back")
        self.ranks.take(0, 1)
        self.a.send(1, b"unread", [bytes(8 * MIB)])
        self.ranks.close(1)
        _lost(self.ranks.take(0, 1), 1)
        self.a.send(1, b"dropped", [bytes(MIB)])
        other.send(0, b"still here")
        _compare(self.ranks.take(0, 1) + self.ranks.rest(0), 2, [(b"still here", ())])

    def test_close_frees_threads_and_descriptors(self) -> None:
        self._deliver([(b"whatever is made once for a process", [bytes(MIB)])])
        self.ranks.close_all()
        before = held()
        self.a, self.b = self.ranks.add(2), self.ranks.add(3)
        self._deliver([(b"read", [bytes(MIB)])])
        self.b.send(2, b"unread", [bytes(8 * MIB)])
        self.ranks.close_all()
        require_freed(before, self.patience)

    def test_frames_travel_between_processes_that_sleep(self) -> None:
        self._need_processes()
        self.ranks.add_echo(2, self.a)
        sent = self._rally()
        self._returns(lambda: self._serve(2, sent), "a frame did not end a wait")

    def test_a_killed_peer_is_reported_once_and_leaves_no_half_frame(self) -> None:
        self._need_processes()
        process = self.ranks.add_echo(2, self.a)
        sent: list[Message] = [(b"%d" % n, [self.noise(3 * MIB)]) for n in range(12)]
        _send(self.a, 2, sent)
        inbox = self.ranks.inboxes[0]
        self.ranks.until(lambda: inbox, "nothing came back")
        process.kill()
        self.ranks.until(lambda: inbox[-1][1] is None, "the death was not reported")
        arrivals = self.ranks.rest(0)
        _lost(arrivals[-1:], 2)
        _compare(arrivals[:-1], 2, sent[: len(arrivals) - 1])

    def _need_processes(self) -> None:
        if self.transport.launcher != "process":
            skip("the transport's nodes are not plain processes")

    def _deliver(self, sent: Sequence[Message]) -> list[Arrival]:
        _send(self.a, self.b.rank, sent)
        arrivals = self.ranks.take(self.b.rank, len(sent))
        _compare(arrivals, self.a.rank, sent)
        return arrivals

    def _rally(self) -> list[Message]:
        """Small frames, and now and then one that no link takes in one go."""
        large = [[self.noise(6 * MIB)], [self.noise(3000)] * 2000]
        return [(b"%d" % n, large[n // 50 % 2] if n % 50 == 25 else ()) for n in range(200)]

    def _serve(self, rank: int, sent: Sequence[Message]) -> None:
        for message in sent:
            self.a.send(rank, *message)
            _compare(self._sleep_for(self.a), rank, [message])

    def _sleep_for(self, end: Transport) -> Sequence[Arrival]:
        while not (arrivals := end.poll()) and not self.over:
            end.wait(FOREVER)
        return arrivals

    def _start(self, call: Callable[[], Any]) -> Background[Any]:
        self.sleepers.append(Background(call))
        return self.sleepers[-1]

    def _returns(self, call: Callable[[], Any], complaint: str) -> Any:
        return self._start(call).result(self.patience, complaint)


def _send(end: Transport, rank: int, messages: Sequence[Message]) -> None:
    for frame, buffers in messages:
        end.send(rank, frame, buffers)


def _compare(arrivals: Sequence[Arrival], sender: int, sent: Sequence[Message]) -> None:
    require(len(arrivals) == len(sent), f"{len(sent)} frames were sent, {len(arrivals)} arrived")
    for number, (rank, frame, buffers) in enumerate(arrivals):
        what, (expected, originals) = f"frame {number} of {len(sent)}", sent[number]
        require(rank == sender, f"{what} came from rank {rank}, not {sender}")
        require(isinstance(frame, bytes), f"{what} arrived as {type(frame).__name__}, not bytes")
        require(frame == expected, f"{what} ({len(expected)} bytes) is damaged or out of order")
        same = list(map(bytes, buffers)) == list(map(bytes, originals))
        require(same, f"the buffers of {what} are not as they were when sent")


def _lost(arrivals: Sequence[Arrival], rank: int) -> None:
    found = [(sender, frame and frame[:20]) for sender, frame, _ in arrivals]
    require(found == [(rank, None)], f"expected one report that rank {rank} is lost, got {found}")
