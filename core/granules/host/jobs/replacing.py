"""Whether a job that has ended did its work, so that its drafts may replace the old outputs."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

from granules.host.jobs.draining import feeders
from granules.model.errors import DatasetError
from granules.wire.protocol.plan import JobPlan


def may_replace(
    plan: JobPlan, feeds: set[tuple[int, int]], nodes: Iterable[Mapping[str, Any]], goes_on: bool
) -> bool:
    """Warns if a stop cut its work short, and raises if a stage had nothing but failures.

    Only stages that lead to such an output count. `goes_on` says that a checkpoint has the rest.
    """
    replacing = [number for number, stage in enumerate(plan.stages) if stage.replaced]
    links = feeds | {(edge.source, edge.target) for edge in plan.edges}
    leading = feeders(replacing, [(target, source) for source, target in links], 1)
    tallies = sorted(one for node in nodes for one in node["tallies"] if one[0] in leading)
    names = ", ".join(repr(name) for number in replacing for name in plan.stages[number].replaced)
    kept = f"dataset {names} was not written, and is left as it was before the job"
    working = {number for number, _, worked, _, _ in tallies if worked}
    for number, _, _, error, _ in tallies:
        if error and number not in working:
            advice = " Remove the checkpoint to read those records again." * plan.checkpointed
            raise DatasetError(
                f"{kept}: every round of {plan.stages[number].name!r} that had work failed."
                f"{advice} The first error: {error}"
            )
    followed = any(data.listing.followed for n in leading for data in plan.stages[n].inputs)
    if goes_on or followed or not any(cut for *_, cut in tallies):
        return True
    logging.getLogger("granules").warning("%s: the job was stopped before its work was done", kept)
    return False
