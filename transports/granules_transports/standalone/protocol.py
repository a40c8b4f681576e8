"""What a host and a server say to each other: lines of JSON, inside mutual TLS.

A caller first sends a route in the clear. `SERVER` leads to the server itself, and any other to the
node that it was made for. The server speaks first, so a host knows that it has been accepted. It
unpickles nothing: an order is opened only in the node that it starts.
"""

import json
from typing import IO, Any, Final

from granules import GranulesError

ROUTE_SIZE: Final = 16
SERVER: Final = b"granules-server\n"
LONGEST_LINE: Final = 16 << 20
DEFAULT_PORT: Final = 7400


def say(stream: IO[bytes], message: dict[str, Any]) -> None:
    stream.write(json.dumps(message).encode() + b"\n")
    stream.flush()


def hear(stream: IO[bytes]) -> dict[str, Any]:
    line = stream.readline(LONGEST_LINE)
    if not line.endswith(b"\n"):
        raise ConnectionResetError("the connection closed")
    message = json.loads(line)
    if not isinstance(message, dict):
        raise ValueError("a message is no object")
    return message


def split_address(address: str, default_host: str | None = None) -> tuple[str, int]:
    """`host:port`, `[v6]:port`, or a host alone."""
    host, colon, port = address.strip().rpartition(":")
    if not colon or port.endswith("]"):
        host, port = ("", port) if port.isdecimal() else (address.strip(), str(DEFAULT_PORT))
    host = host.removeprefix("[").removesuffix("]") or default_host or ""
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise GranulesError(f"{address!r} is no address: write it as host:port")
    return host, int(port)
