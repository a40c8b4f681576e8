"""Kinds of work that users bring, by subject. Each module has its rows, and every contender."""

from importlib import import_module

MODULES = [
    "collectives", "calls", "keyed", "mean", "host", "counting", "read", "write", "executor",
    "frames", "kmeans", "graph", "grep", "memory", "windows", "state", "kafka", "mqtt", "map",
    "dashboard",
]  # fmt: skip


def subjects(size):
    modules = [import_module(f"{__name__}.{name}") for name in MODULES]
    return [workload for module in modules for workload in module.workloads(size)]
