"""Registers the built-in datasets, brokers and launchers, as any plugin would."""

from granules.plugin import hookimpl


@hookimpl
def granules_datasets() -> dict[str, str]:
    return {
        "csv": "granules_plugins.datasets.csv.dataset:CsvDataset",
        "files": "granules_plugins.datasets.files:FilesDataset",
        "jsonl": "granules_plugins.datasets.text.jsonl:JsonlDataset",
        "kafka": "granules_plugins.datasets.brokers.kafka.dataset:KafkaDataset",
        "mqtt": "granules_plugins.datasets.brokers.mqtt.dataset:MqttDataset",
        "npy": "granules_plugins.datasets.npy.dataset:NpyDataset",
        "parquet": "granules_plugins.datasets.parquet.dataset:ParquetDataset",
        "sqlite": "granules_plugins.datasets.sqlite.dataset:SqliteDataset",
        "stream": "granules_plugins.streams.dataset:StreamDataset",
        "text": "granules_plugins.datasets.text.plain:TextDataset",
    }


@hookimpl
def granules_brokers() -> dict[str, str]:
    return {
        "direct": "granules_plugins.streams.direct.broker:DirectBroker",
        "nats": "granules_plugins.streams.nats.broker:NatsBroker",
    }


@hookimpl
def granules_launchers() -> dict[str, str]:
    return {
        "process": "granules_plugins.launchers.process:ProcessLauncher",
        "thread": "granules_plugins.launchers.thread:ThreadLauncher",
    }
