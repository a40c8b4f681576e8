"""The checked options of the `mqtt` dataset."""

import os
from typing import Any

import attrs

from granules import DatasetError
from granules_plugins.datasets.options import flag, seconds

FOR_EVER = 0xFFFFFFFF  # as a session's expiry


def _text(_: object, field: Any, value: Any) -> None:
    if value is not None and not isinstance(value, str):
        raise DatasetError(f"{field.name} must be a string, not {type(value).__name__}")


def _timeout(value: object) -> float:
    return seconds("timeout", value)


def _path(value: Any) -> Any:
    return os.path.abspath(value) if isinstance(value, str | os.PathLike) else value


@attrs.frozen(kw_only=True)
class Server:
    """Where the broker is, and how to log in to it."""

    host: str = attrs.field(validator=_text)
    port: int
    username: str | None = attrs.field(validator=_text, repr=False)
    password: str | None = attrs.field(validator=_text, repr=False)
    tls: bool
    ca_file: str | None = attrs.field(converter=_path, validator=_text)
    cert_file: str | None = attrs.field(converter=_path, validator=_text)
    key_file: str | None = attrs.field(converter=_path, validator=_text)
    protocol: str = attrs.field(converter=str)
    timeout: float = attrs.field(converter=_timeout)

    def __attrs_post_init__(self) -> None:
        if not self.host or "/" in self.host or "@" in self.host or self.host.count(":") == 1:
            raise DatasetError(
                "host must be a name or an IP address alone: pass port=, tls=, username= and "
                "password= for the rest"
            )
        if type(self.port) is not int or not 0 < self.port < 1 << 16:
            raise DatasetError(f"port must be a number from 1 to 65535, not {self.port!r}")
        if self.protocol not in ("5", "3.1.1"):
            raise DatasetError(f"protocol must be '5' or '3.1.1', not {self.protocol!r}")
        if self.password is not None and self.username is None:
            raise DatasetError("password= needs username=")
        if self.key_file and not self.cert_file:
            raise DatasetError("key_file= needs cert_file=")
        if not flag("tls", self.tls) and (self.ca_file or self.cert_file):
            raise DatasetError("ca_file= and cert_file= are for TLS: leave out tls=False")
        if not 0 < self.timeout <= 86_400:
            raise DatasetError("timeout must be more than 0 s, and at most a day")

    def __str__(self) -> str:
        return f"the MQTT broker at {self.host}:{self.port}"


@attrs.frozen
class Session:
    """What the broker keeps for a client: for `expiry` seconds after a connection is lost.

    One that is not `kept` is also removed when its reader closes.
    """

    client_id: str
    expiry: int
    kept: bool


def check_filter(topic: object) -> str:
    if not isinstance(topic, str) or not topic or "\0" in topic or len(topic.encode()) >= 1 << 16:
        raise DatasetError(f"an MQTT topic is a string such as 'plant/+/heat', not {topic!r}")
    *inner, last = topic.split("/")
    if any(has_wildcard(level) and level != "+" for level in inner) or (
        has_wildcard(last) and len(last) > 1
    ):
        raise DatasetError(
            f"in the MQTT topic {topic!r}, '+' must be a whole level, and '#' the whole last level"
        )
    return topic


def has_wildcard(topic: str) -> bool:
    return "+" in topic or "#" in topic
