"""Naming a job's bottleneck, from its stats alone.

Each rule gives a sentence or None, and the first sentence wins. Causes come before their symptoms:
heavy traffic fills edges, a full edge leaves stages idle, and so does a straggler.
"""

from operator import attrgetter
from typing import Final

from attrs import evolve

from granules.diagnostics.hangs import hang, held_watermark, is_standing, long_round, silent_node
from granules.diagnostics.tables import amount, duration
from granules.model.stats import Bottleneck, EdgeStats, InstanceStats, JobRecord

MATTERS: Final = 0.3  # of the job's time
SKEW: Final = 1.5  # how many times the others' work makes a straggler
SHORT_JOB: Final = 0.02
SMALL_STEP: Final = 100e-6  # about what it takes to wake another process
MANY_STEPS: Final = 100
LARGE_EXCHANGE: Final = 32 << 10  # from here on, copying costs more than a barrier does
COPYING: Final = 300e6  # bytes a second that leave time for little else
SMALL_MESSAGE: Final = 2e-6  # work that is no more than the sending and receiving


def explain(stats: JobRecord) -> str:
    return bottleneck(stats).text


def bottleneck(stats: JobRecord) -> Bottleneck:
    if found := silent_node(stats):
        return found
    if not any(stage.instances for stage in stats.stages.values()):
        return Bottleneck("Nothing is known: no node of this job has sent its counters.")
    case = _Case(stats)
    if case.time < SHORT_JOB:
        took = "has run for" if stats.state == "running" else "took"
        return Bottleneck(f"Too short to judge: the job {took} only {duration(case.time)}.")
    idle, long = case.work < MATTERS * case.time, long_round(stats)
    if long and is_standing(stats, long):
        return hang(stats, long)
    if found := held_watermark(stats, idle):
        return found
    rules = (
        case.traffic, case.full_edge, case.full_stream, case.exchanges, case.small_rounds,
        case.straggler, case.uneven_steps, case.idle, case.setup, case.crowded, case.one_lock,
        case.waiting, case.too_few,
    )  # fmt: skip
    for rule in rules:
        if text := rule():
            if long and rule in (case.waiting, case.idle):
                return hang(stats, long)
            blameless = rule in (case.idle, case.crowded)
            found = Bottleneck(text, *((None, None) if blameless else case.blamed))
            break
    found = found or Bottleneck(case.none())
    return evolve(found, text=f"{found.text} Now {long.summary}.") if long else found


class _Case:
    def __init__(self, stats: JobRecord) -> None:
        self.stats = stats
        self.stages = {name: stage for name, stage in stats.stages.items() if stage.instances}
        # After a recovery the counters cover only the last attempt, and `elapsed` all of them.
        self.time: float = max(stage.total for stage in self.stages.values())
        self.work: float = sum(stage.work for stage in self.stages.values())
        self.name = max(self.stages, key=self._load)  # the stage that the job's time hangs on
        self.stage = self.stages[self.name]
        self.blamed: tuple[str, str | None] = self.name, None  # unless a rule names others
        self.processes = {(node.machine, node.pid): node.cpu for node in stats.nodes}
        self.cores_used = sum(self.processes.values()) / (self.time or 1)

    def traffic(self) -> str | None:
        if not (edges := self.stats.edges):
            return None
        size, count = sum(edge.bytes for edge in edges), sum(edge.sent for edge in edges)
        if size >= COPYING * max(self.time, self.work / 2):
            edge = max(edges, key=attrgetter("bytes"))
            self.blamed = edge.source, edge.name
            return (
                f"Communication: edge {edge.name!r} carried {amount(edge.bytes)} in "
                f"{duration(self.time)}, so send less: reduce before emitting, load data where it "
                "is used, or give arrays that do not change to rt.share."
            )
        if count * SMALL_MESSAGE >= max(self.work, MATTERS * self.time):
            edge = max(edges, key=attrgetter("sent"))
            self.blamed = edge.source, edge.name
            return (
                f"Communication: edge {edge.name!r} carried {edge.sent:,} messages, with "
                f"{duration(self.work / count)} of work for each, so emit lists or arrays of many."
            )
        return None

    def full_edge(self) -> str | None:
        full = [edge for edge in self.stats.edges if self._fullness(edge) >= MATTERS * self.time]
        if not full:
            return None
        # A slow stage fills every edge that leads to it. Feedback never fills, so the chain ends.
        chain = [max(full, key=self._fullness)]
        while onward := [e for e in full if e.source == chain[-1].target and e not in chain]:
            chain.append(max(onward, key=self._fullness))
        edge, name = chain[-1], chain[-1].target
        behind, self.blamed = [edge.source], (name, edge.name)
        for held in behind:  # which grows
            behind += sorted({e.source for e in full if e.target == held} - {*behind})
        said = (
            f"A full edge: {edge.name!r} was full for {self._share(self._fullness(edge))} and held "
            f"back {', '.join(map(repr, behind[:5]))}, as"
        )
        if found := self._straggler(name):
            return (
                f"{said} {name!r}[{found[0].index}] worked for {duration(found[0].work)} and the "
                f"others for {duration(found[1])} each, so spread the keys more evenly."
            )
        if (load := self._load(name)) < MATTERS * self.time:
            return (
                f"{said} {name!r} leaves its messages waiting and worked for only "
                f"{self._share(load)}, so have it run more often or take more in a round."
            )
        return (
            f"{said} the slow stage {name!r} worked for {self._share(load)}, so make it faster or "
            f"give it more than its {_some(len(self.stages[name].instances), 'instance')}."
        )

    def full_stream(self) -> str | None:
        for name, stage in self.stages.items():
            held = stage.blocked / len(stage.instances)
            if stage.published and held >= MATTERS * self.time:
                self.blamed = name, None
                return (
                    f"A full stream: {name!r} waited to publish for {self._share(held)}, so make "
                    "its subscriber faster or give that more instances."
                )
        return None

    def exchanges(self) -> str | None:
        for name, stage in self.stages.items():
            if not (gang := stage.gang) or (whole := gang.w + gang.wait) < MATTERS * self.time:
                continue
            w, h, wait = (total / gang.count for total in (gang.w, gang.h, gang.wait))
            waits = gang.wait >= MATTERS * whole
            if h >= LARGE_EXCHANGE and (waits or gang.h >= 3 * COPYING * whole):
                self.blamed = name, None
                return (
                    f"Communication: gang {name!r} moved {amount(h)} in {duration(wait)} for every "
                    f"{duration(w)} of work, so send less, or compute more between exchanges."
                )
            if gang.count >= MANY_STEPS and (waits or w < SMALL_STEP):
                self.blamed = name, None
                return (
                    f"Steps too small to gain from more nodes: the {gang.count:,} supersteps of "
                    f"{name!r} had {duration(w)} of work each and {duration(wait)} at the barrier, "
                    "so do more between syncs, or use fewer nodes."
                )
        return None

    def small_rounds(self) -> str | None:
        rounds = sum(stage.rounds for stage in self.stages.values())
        # Small rounds that are far apart are waiting for something, and cost nothing.
        if rounds < MANY_STEPS or max(self.work, self.time / 3) > SMALL_STEP * rounds:
            return None
        name = max(self.stages, key=lambda name: self.stages[name].rounds)
        stage, self.blamed = self.stages[name], (name, None)
        return (
            f"Steps too small to gain from more nodes: the {stage.rounds:,} rounds of {name!r} had "
            f"{duration(stage.work / stage.rounds)} of work each, so do more in a round."
        )

    def straggler(self) -> str | None:
        if not (found := self._straggler(self.name)):
            return None
        worst, others = found
        taken = (self.stage.messages_in - worst.messages_in) / (len(self.stage.instances) - 1)
        advice = "so share the work more evenly, or cut it into smaller pieces"
        if worst.messages_in > SKEW * taken + 1:
            advice = (
                f"as it took {worst.messages_in:,} of the stage's {self.stage.messages_in:,} "
                "messages, so spread the keys more evenly"
            )
        return (
            f"A straggler: {self.name!r}[{worst.index}] on node {worst.node} worked for "
            f"{duration(worst.work)} and the others for {duration(others)} each, {advice}."
        )

    def uneven_steps(self) -> str | None:
        gang = self.stage.gang
        if gang is None or gang.w - gang.mean_w < MATTERS * self.time:
            return None
        return (
            f"A straggler in each superstep: the slowest node of gang {self.name!r} worked for "
            f"{duration(gang.w)} in all and the average one for {duration(gang.mean_w)}, so even "
            "out each superstep's work."
        )

    def idle(self) -> str | None:
        if self.work >= MATTERS * self.time:
            return None
        queued = max(i.queued for stage in self.stages.values() for i in stage.instances)
        if queued >= MATTERS * self.time:
            return (
                f"Waiting for a thread: rounds were queued for {self._share(queued)} behind other "
                "work, so run fewer jobs at once, or add nodes."
            )
        return (
            f"Waiting for input: the tasks worked for only {self._share(self.work)}, and were "
            "otherwise dormant until data or a tick came, so feed them faster; more cores will "
            "not help."
        )

    def setup(self) -> str | None:
        longest = max(instance.setup for instance in self.stage.instances)
        if self.stage.setup < self.stage.work / 2 or longest < self.time / 2:
            return None
        return (
            f"Setup: {self.name!r} took {self._share(longest)} to set up, so load less or over "
            "more instances, or keep the job running and give it more to do."
        )

    def crowded(self) -> str | None:
        nodes = self.stats.nodes
        waited = sum(node.crowded for node in nodes) / len(nodes)
        # Many sleepers add up to a long wait too, but they have no use for a core.
        if waited < MATTERS * self.time or self.stage.cpu < 0.05 * self.time:
            return None
        if self.cores_used >= 0.75 * self.stats.cores:  # its own threads are the crowd
            return None
        return (
            f"A crowded machine: the job got {self.cores_used:.1f} of "
            f"{_some(self.stats.cores, 'core')}, and each node waited for one for "
            f"{self._share(waited)}, so run fewer other programs beside it."
        )

    def one_lock(self) -> str | None:
        """Threads of one process that take turns keep it at about one core."""
        processes, stage = len(self.processes), self.stage
        spare = processes < min(self.stats.cores, len(stage.instances))
        if not spare or stage.gang or not 0.6 <= self.cores_used / processes <= 1.15:
            return None
        if stage.cpu > 0.7 * stage.work:
            return None
        return (
            f"Python's global lock: the instances of {self.name!r} took turns in "
            f"{_some(processes, 'process', 'es')} and used {self.cores_used:.1f} of "
            f"{self.stats.cores} cores, so run them on a node process for each core."
        )

    def waiting(self) -> str | None:
        stage = self.stage
        inside = stage.work - stage.setup - stage.teardown
        # Where the processes are busy, what the rounds wait for is a core.
        if stage.cpu >= MATTERS * inside or self.cores_used >= 0.6 * len(self.processes):
            return None
        advice = "give it more instances, which need no more cores"
        if stage.queued >= MATTERS * inside:
            advice = f"raise threads=, as they were also queued for {duration(stage.queued)}"
        return (
            f"Rounds that wait rather than compute: {self.name!r} computed for "
            f"{duration(stage.cpu)} of its {duration(inside)} in rounds, and otherwise waited for "
            f"I/O, a sleep or another program, so {advice}."
        )

    def too_few(self) -> str | None:
        count, cores, load = len(self.stage.instances), self.stats.cores, self._load(self.name)
        busy = max(self.work / self.time, self.cores_used)  # a library may have threads of its own
        if count >= cores or load < MATTERS * self.time or busy >= 0.75 * cores:
            return None
        what = "A serial stage" if count == 1 else "Too few instances"
        return (
            f"{what}: {self.name!r} worked for {self._share(load)} with {_some(count, 'instance')} "
            f"on {cores} cores, so give it {cores} instances, or move its work to a stage that has."
        )

    def none(self) -> str:
        cores = self.stats.cores
        busy = min(self.work / self.time, cores)
        advice = "so more cores or faster code would help"
        if busy < 0.6 * cores:
            advice = "as stages wait for each other; a trace shows when"
        return (
            f"No one bottleneck: the tasks kept {busy:.1f} of {_some(cores, 'core')} busy for "
            f"{duration(self.time)}, {self.name!r} most of all, {advice}."
        )

    def _load(self, name: str) -> float:
        """The least time in which a stage's work could be done as it is divided."""
        works = [instance.work for instance in self.stats.stages[name].instances]
        return min(max([*works, sum(works) / self.stats.cores]), self.time)

    def _straggler(self, name: str) -> tuple[InstanceStats, float] | None:
        """The instance, and the mean work of the others."""
        stage = self.stats.stages[name]
        if len(stage.instances) < 2:
            return None
        worst = max(stage.instances, key=attrgetter("work"))
        others = max(stage.work - worst.work, 0) / (len(stage.instances) - 1)
        stands_out = worst.work >= SKEW * others and worst.work - others >= MATTERS * self.time
        if self.crowded():  # then one may only have been unlucky, unless it also computed more
            stands_out &= worst.cpu * (len(stage.instances) - 1) >= SKEW * (stage.cpu - worst.cpu)
        return (worst, others) if stands_out else None

    def _fullness(self, edge: EdgeStats) -> float:
        return edge.full / max(len(self.stats.stages[edge.source].instances), 1)

    def _share(self, seconds: float) -> str:
        return f"{min(seconds / self.time, 1):.0%} of {duration(self.time)}"


def _some(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{plural * (count != 1)}"
