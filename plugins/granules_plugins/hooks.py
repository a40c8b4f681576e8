"""Registers the built-in datasets and launchers, as any plugin would."""

from granules.plugin import hookimpl


@hookimpl
def granules_datasets() -> dict[str, str]:
    return {
        "csv": "granules_plugins.datasets.csv:CsvDataset",
        "npy": "granules_plugins.datasets.npy:NpyDataset",
        "text": "granules_plugins.datasets.text:TextDataset",
    }


@hookimpl
def granules_launchers() -> dict[str, str]:
    return {
        "process": "granules_plugins.launchers.process:ProcessLauncher",
        "thread": "granules_plugins.launchers.thread:ThreadLauncher",
    }
