"""Ready tasks for streams. They are written on Granules' public names alone."""

from granules.operators.join import IntervalJoin
from granules.operators.map.retry import Retry
from granules.operators.map.task import Map
from granules.operators.shapes import Session, Sliding, Tumbling, Window
from granules.operators.windows import Windows

__all__ = ["IntervalJoin", "Map", "Retry", "Session", "Sliding", "Tumbling", "Window", "Windows"]
