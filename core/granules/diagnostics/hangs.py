"""The rules of `explain` for a job that stands still: a long round, or a watermark that is held."""

from typing import Final

from granules.diagnostics.stacks import culprits_first, summary
from granules.diagnostics.tables import duration
from granules.model.stats import Bottleneck, JobRecord, RoundStack
from granules.plugin import system
from granules.wire.protocol.stacks import CALL

LONG: Final = 0.5  # seconds, of a round or of a partition's silence
UNUSUAL: Final = 5  # how many times its stage's mean makes a round long
MANY: Final = 100  # values or supersteps for each round, which show a loop that is getting on


def silent_node(stats: JobRecord) -> Bottleneck | None:
    if not stats.silent:
        return None
    text = (
        f"A silent node: {summary(stats.silent)}. It does not answer, as happens while C code "
        "holds its global lock, so give that call less to do at once."
    )
    if why := system.lacks("Reading such a node's stack"):
        text += f" {why}."
    return Bottleneck(text, stats.silent[0].stage)


def long_round(stats: JobRecord) -> RoundStack | None:
    found = []
    for stage in stats.stages.values():
        if (oldest := stage.oldest) and oldest.age >= LONG:
            # Other instances may be stuck as well, so their running rounds must not count.
            running = oldest.age * sum(one.state == "activated" for one in stage.instances)
            unusual = oldest.age * stage.rounds >= UNUSUAL * (stage.busy - running)
            if unusual or not stage.rounds or oldest.what == CALL:
                found.append(oldest)
    return next(iter(culprits_first(found)), None)


def is_standing(stats: JobRecord, stack: RoundStack) -> bool:
    """Whether nothing suggests a source or a gang that does all its work in one round."""
    if stack.what == CALL:
        return True
    stage = stats.stages[stack.stage or ""]
    one = next(one for one in stage.instances if one.index == stack.index)
    if (gang := stage.gang) and gang.count and stack.waits is None:
        stepped = gang.w + gang.wait  # the time in supersteps that have ended
        if one.busy - stepped >= max(LONG, stepped / 2):
            return True
    moves = one.messages_out + one.reports + one.published + (stage.gang.count if stage.gang else 0)
    return stack.waits is None and moves < MANY * (one.rounds + 1)


def hang(stats: JobRecord, stack: RoundStack) -> Bottleneck:
    if stack.what == CALL:
        advice = "If it is stuck, Map(timeout=) limits a call. If all are slow, raise concurrency="
        return Bottleneck(f"A long call: {stack.summary}. {advice}.", stack.stage)
    text = f"A long round: {stack.summary}"
    if stats.checkpoint_age is not None:
        text += (
            f", and the job's output has waited {duration(stats.checkpoint_age)} for a checkpoint"
        )
    advice = "If it is stuck, job.stacks() shows how it got there, and timeout= limits a round"
    return Bottleneck(f"{text}. {advice}.", stack.stage)


def held_watermark(stats: JobRecord, idle: bool) -> Bottleneck | None:
    """In a job that is not `idle`, only a partition that is silent and behind the others counts."""
    for name, stage in stats.stages.items():
        if (held := stage.holdback) and (idle or (held.behind and (held.silent or 0) >= LONG)):
            cause, cure = "is furthest behind", "have it send, end or move its watermark"
            if held.silent is not None:
                cause = f"has had no record for {duration(held.silent)}"
                cure = "give the dataset a shorter idle=, after which a silent partition is passed"
            text = (
                f"A watermark is held back: the windows or timers of {name!r} wait for "
                f"{held.input}, which {cause}, so {cure}."
            )
            return Bottleneck(text, name)
    return None
