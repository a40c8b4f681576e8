"""Registers the built-in transports, as any plugin would."""

from granules.plugin import hookimpl


@hookimpl
def granules_transports() -> dict[str, str]:
    return {
        "inproc": "granules_transports.inproc:InprocTransport",
        "shm": "granules_transports.shm:ShmTransport",
        "tcp": "granules_transports.tcp:TcpTransport",
    }


@hookimpl
def granules_launchers() -> dict[str, str]:
    return {"standalone": "granules_transports.standalone.launcher:StandaloneLauncher"}
