from math import inf

from granules.node.data.timeline import Timeline
from granules.wire.datasets import EventTime


def test_a_restored_partition_is_as_far_as_its_slowest_file_until_it_is_read():
    timeline = Timeline("rows", EventTime("at", 20, inf), ["all"], 0, lenient=False)
    timeline.restore({"all": {None: 899, "fast.csv": 899, "slow.csv": 599}})
    (watermark, idle), _ = timeline.followed([("all", True)], 0)
    assert (watermark, idle) == (579, False)
