"""The options of the `nats` broker. A secret is named here, and read only to connect."""

import os
import re
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

import attrs

from granules import DatasetError
from granules.plugin import check_options
from granules_plugins.datasets.options import seconds, skips
from granules_plugins.tls import client_context

LONGEST_TIMEOUT: Final = 100
"""JetStream knows a repeated message for 120 s, so no retry may come later."""

_SERVER = re.compile(r"((nats|tls)://)?([\w.-]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?")


def _servers(given: object) -> tuple[str, ...]:
    servers = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not servers or not all(isinstance(s, str) and _SERVER.fullmatch(s) for s in servers):
        raise DatasetError(
            "the nats broker needs servers: addresses such as 'nats://host:4222' or "
            "'tls://host:4222', with no password or token in them"
        )
    return tuple(s if "://" in s else f"nats://{s}" for s in map(str, servers))


def _timeout(given: object) -> float:
    if not 1 <= (timeout := seconds("timeout", given)) <= LONGEST_TIMEOUT:
        raise DatasetError(f"the nats broker's timeout must be from 1 to {LONGEST_TIMEOUT} s")
    return timeout


@attrs.frozen
class Options:
    servers: tuple[str, ...] = attrs.field(default=(), converter=_servers)
    stream: str = "GRANULES"
    prefix: str = "granules"
    replicas: int | None = None
    timeout: float = attrs.field(default=30, converter=_timeout)
    on_malformed: str = "fail"
    on_lost: str = "fail"
    user: str | None = None
    password_file: str | None = None
    password_env: str | None = None
    token_file: str | None = None
    token_env: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None

    def __attrs_post_init__(self) -> None:
        skips(self.on_malformed)
        _need(self.on_lost in ("fail", "skip"), "on_lost must be 'fail' or 'skip'")
        for field in attrs.fields(Options):
            value = getattr(self, field.name)
            if field.type in (str, str | None) and value is not field.default:
                _need(isinstance(value, str), f"{field.name} must be a string")
        _need(re.fullmatch(r"[\w-]+", self.stream), "stream must be letters, digits, _ and -")
        _need(re.fullmatch(r"[\w-]+(\.[\w-]+)*", self.prefix), "prefix must be a plain subject")
        whole = type(self.replicas) is int and 1 <= self.replicas <= 5
        _need(self.replicas is None or whole, "replicas must be from 1 to 5")
        passwords = bool(self.password_file) + bool(self.password_env)
        tokens = bool(self.token_file) + bool(self.token_env)
        _need(passwords + tokens <= 1, "password or token must come from one place")
        _need(bool(self.user) == passwords, "user goes with password_file or password_env")
        _need(self.cert_file or not self.key_file, "key_file goes with cert_file")

    def credentials(self) -> dict[str, Any]:
        """The arguments of nats-py's `connect`. They are read each time, and so can be renewed."""
        return {
            "user": self.user,
            "password": _secret("password", self.password_file, self.password_env),
            "token": _secret("token", self.token_file, self.token_env),
            "tls": self._tls(),
        }

    def _tls(self) -> ssl.SSLContext | None:
        if not (self.ca_file or self.cert_file or any(s.startswith("tls:") for s in self.servers)):
            return None
        try:
            return client_context(self.ca_file, self.cert_file, self.key_file)
        except ValueError as error:
            raise DatasetError(f"the nats broker cannot use {error}") from None


def parse(given: Mapping[str, Any]) -> Options:
    for name in given.keys() & {"password", "token"}:
        raise DatasetError(f"keep the {name} out of the options: use {name}_file or {name}_env")
    check_options("the nats broker", Options, given)
    return Options(**given)


def _need(holds: object, rule: str) -> None:
    if not holds:
        raise DatasetError(f"the nats broker's {rule}")


def _secret(what: str, file: str | None, variable: str | None) -> str | None:
    # Neither name is shown, as the secret itself may have been put there by mistake.
    if variable:
        _need(os.environ.get(variable), f"{what}_env names a variable that is not set")
        return os.environ[variable]
    if not file:
        return None
    try:
        secret = Path(file).read_text(encoding="utf-8-sig").strip()
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise DatasetError(f"the nats broker's {what}_file cannot be read: {cause}") from None
    _need(secret, f"{what}_file is empty")
    _need(secret.isprintable(), f"{what}_file must hold one line of UTF-8 text")
    return secret
