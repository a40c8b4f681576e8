import os
import ssl
import tempfile
from pathlib import Path
from types import SimpleNamespace

from granules_transports.framing import Spares
from granules_transports.tcp.link import Link
from granules_transports.tcp.tls import random_credentials


def test_a_short_tcp_info_does_not_count_as_a_cut():
    assert not Link(SimpleNamespace(getsockopt=lambda *_: b"\xff" * 4), Spares(), 0).is_cut(15)


def test_a_key_that_passes_through_a_file_is_encrypted_and_then_removed(monkeypatch, tmp_path):
    load, seen = ssl.SSLContext.load_cert_chain, []

    def watched(context, path, **options):
        seen.append((Path(path), Path(path).read_text()))
        load(context, path, **options)

    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(ssl.SSLContext, "load_cert_chain", watched)
    random_credentials().context(server=True)
    [(path, text)] = seen
    assert tmp_path in path.parents and "BEGIN ENCRYPTED PRIVATE KEY" in text
    assert not list(tmp_path.iterdir())
