"""Derives the keys and certificates of mutual TLS from one shared secret.

Python has TLS with a pre-shared key only from 3.13. So a key pair is derived from the secret, and
each side shows the same self-signed certificate and trusts no other. Only a holder of the secret
can sign for it.
"""

import hashlib
import os
import ssl
import zlib
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from granules import GranulesError
from granules.plugin import system


class Credentials(NamedTuple):
    certificate: str
    key: str
    password: bytes

    def __repr__(self) -> str:
        return "Credentials(...)"

    def context(self, server: bool) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=self.certificate)
        if server:
            context.num_tickets = 0
        # `ssl` loads a key only from a path. It is encrypted, in case that is on a disk.
        with system.briefly_named((self.certificate + self.key).encode()) as path:
            context.load_cert_chain(path, password=self.password)
        return context


def random_credentials() -> Credentials:
    return _from_seed(os.urandom(32))


def derive(secret: str) -> Credentials:
    """Anyone who connects is shown the certificate and may guess at home, so guessing is slow."""
    return _from_seed(
        hashlib.scrypt(secret.encode(), salt=b"granules", n=2**14, r=8, p=1, dklen=32)
    )


def _from_seed(seed: bytes) -> Credentials:
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import (
        BestAvailableEncryption,
        Encoding,
        PrivateFormat,
    )

    key = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "granules")])
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), 1, datetime(1970, 1, 2), datetime(9999, 1, 1)
    )
    password = os.urandom(32).hex().encode()
    return Credentials(
        builder.sign(key, None).public_bytes(Encoding.PEM).decode(),
        key.private_bytes(
            Encoding.PEM, PrivateFormat.PKCS8, BestAvailableEncryption(password)
        ).decode(),
        password,
    )


def find_secret(given: str | os.PathLike[str] | None) -> str:
    """The secret given, or in the file given, or else the one that the environment supplies."""
    if given is None:
        file = os.environ.get("GRANULES_SECRET_FILE")
        given = os.environ.get("GRANULES_SECRET") or (Path(file) if file else None)
    advice = "make one with `granules secret`, and put it in GRANULES_SECRET or in a file"
    if given is None:
        raise GranulesError(f"nodes on other machines need a secret: {advice}")
    if not isinstance(given, str):
        try:
            given = Path(given).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not text"
            raise GranulesError(f"cannot read the secret in {given}: {cause}") from None
    secret = given.strip()
    if len(secret) < 32 or len(set(secret)) < 10 or len(zlib.compress(secret.encode())) < 30:
        raise GranulesError(
            f"the secret is weak, and must be 32 random characters or more: {advice}"
        )
    return secret
