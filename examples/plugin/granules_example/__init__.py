"""The hooks. Classes are named as strings, so that they are imported only when they are used."""

from granules.plugin import hookimpl


@hookimpl
def granules_transports():
    return {"loopback": "granules_example.loopback:LoopbackTransport"}


@hookimpl
def granules_datasets():
    return {"zip": "granules_example.archive:ZipDataset"}
