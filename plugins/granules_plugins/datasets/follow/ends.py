"""Cursors of followed logs that no reader gave: for `start="end"`, and for a new size."""

import os
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from granules_plugins.datasets.follow.log_file import LONGEST_TOP, WINDOW, Log, OpenFile
from granules_plugins.datasets.follow.log_reader import Format
from granules_plugins.datasets.follow.rotation import Tracker
from granules_plugins.datasets.lines.blocks import BLOCK, Excerpt, whole_lines
from granules_plugins.datasets.paths import compressed


def cursors_at_end(dataset: Format, share: dict[str, Any], instances: int) -> list[Any]:
    """For each instance, the cursor of a `LogReader` that has read all there is."""
    with closing(_tracker_of_all(dataset, share)) as tracker:
        for log in tracker.scan(hold_back=False):
            if file := tracker.file(log):
                _pass_over(dataset, log, file)
        return tracker.dealt(instances)


def cursors_dealt_anew(
    dataset: Format, share: dict[str, Any], cursors: Sequence[Any], instances: int
) -> list[Any]:
    """For each instance, the marks of the logs that are now its own, whoever had them."""
    tracker = _tracker_of_all(dataset, share)
    tracker.absorb(list(filter(None, cursors)))
    return tracker.dealt(instances)


def _tracker_of_all(dataset: Format, share: dict[str, Any]) -> Tracker:
    """It deals logs by the rule that is in `share`, which may be any instance's."""
    return Tracker(dataset.paths, share | {"index": 0, "of": 1}, dataset.telling_lines, None)


def _pass_over(dataset: Format, log: Log, file: OpenFile) -> None:
    """A log too short to show its layout stays at its top, where it has no whole record."""
    hole, text = file.hole(), dataset.text(log.path)
    top = file.read(hole, LONGEST_TOP)
    finished = len(top) < LONGEST_TOP and (file.ended or not file.wait())
    span = dataset.first_span(Excerpt(text, 0, top if finished else whole_lines(top)))
    if span is None:
        return
    end = _lines_end(file)
    if not compressed(log.path):
        end = dataset.records_end(span._replace(file=text, start=hole + span.start, end=end))
    log.layout, back = span.layout, min(end, WINDOW)
    log.advance(end, file.top(WINDOW), file.read(end - back, back))


def _lines_end(file: OpenFile) -> int:
    """The place after the last line that its writer has finished."""
    if compressed(file.path):
        size = 0
        while chunk := file.read(size, LONGEST_TOP):
            size += len(chunk)
    else:
        size = os.fstat(file.descriptor).st_size
    if file.ended or not file.wait():
        return size
    for end in range(size, 0, -BLOCK):
        start = max(end - BLOCK, 0)
        if lines := whole_lines(file.read(start, end - start)):
            return start + len(lines)
    return 0
