"""How a pool's workers share a file of lines."""

import os
from itertools import pairwise


def spans(path, parts, header=False):
    """About equal ranges of whole lines, each as the path, a start and an end."""
    length = os.path.getsize(path)
    with open(path, "rb") as file:
        starts = {len(file.readline()) if header else 0}
        for part in range(1, parts):
            starts.add(file.seek(length * part // parts) + len(file.readline()))
    return [(path, start, end) for start, end in pairwise(sorted({*starts, length}))]


def text_of(span):
    path, start, end = span
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(end - start).decode()
