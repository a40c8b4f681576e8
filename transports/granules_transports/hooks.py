"""Registers the built-in transports, as any plugin would."""

import sys

from granules.plugin import hookimpl


@hookimpl
def granules_transports() -> dict[str, str]:
    return {
        "inproc": "granules_transports.inproc:InprocTransport",
        "mpi": "granules_transports.mpi.transport:MpiTransport",
        "shared_memory": "granules_transports.shm.transport:SharedMemoryTransport",
        "shm": "granules_transports.shm.transport:ShmTransport",
        "tcp": "granules_transports.tcp.transport:TcpTransport",
    }


@hookimpl
def granules_launchers() -> dict[str, str]:
    return {
        "mpi": "granules_transports.mpi.launcher:MpiLauncher",
        "ray": "granules_transports.ray:RayLauncher",
        "standalone": "granules_transports.standalone.launcher:StandaloneLauncher",
    }


@hookimpl
def granules_default_launcher() -> str | None:
    world = sys.modules.get("granules_transports.mpi.world")
    return "mpi" if world and world.is_host() else None
