"""Ready tasks for streams in event time. They are written on Granules' public names alone."""

from granules.operators.join import IntervalJoin
from granules.operators.shapes import Session, Sliding, Tumbling, Window
from granules.operators.windows import Windows

__all__ = ["IntervalJoin", "Session", "Sliding", "Tumbling", "Window", "Windows"]
