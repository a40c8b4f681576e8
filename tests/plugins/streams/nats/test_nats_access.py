import ipaddress
import logging
import subprocess
import sys
import traceback
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from granules import DatasetError, GranulesError, Runtime, dataset

SECRET = "open-" + "sesame"


def round_trip(rt):
    job = rt.submit(lambda ctx: ctx.report(ctx.read("in")), datasets={"in": dataset("stream", "t")})
    with rt.stream("t") as out:
        out.publish("hello")
    return [value for part in job.result() for value in part]


def refusal(streams):
    with pytest.raises(GranulesError) as caught:
        Runtime(nodes=1, transport="inproc", streams=streams)
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


def certify(folder):
    """One self-signed certificate, which is the authority, the server's and the client's."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    day, address = timedelta(1), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([address]), False)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "cert.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    )
    return folder / "cert.pem", folder / "key.pem"


def test_tls_and_a_password_come_from_files_beside_the_config(serve, on, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    cert, key = certify(tmp_path)
    server = serve(
        f'tls {{cert_file: "{cert}", key_file: "{key}", ca_file: "{cert}", verify: true}}\n'
        f'authorization {{user: ann, password: "{SECRET}"}}'
    )
    (tmp_path / "password").write_text(f"\ufeff{SECRET}\r\n")
    (tmp_path / "granules.toml").write_text(f"""
        nodes = 1
        [streams]
        broker = "nats"
        servers = ["{server.url.replace("nats:", "tls:")}"]
        user = "ann"
        password_file = "password"
        ca_file = "cert.pem"
        cert_file = "cert.pem"
        key_file = "key.pem"
    """)
    with Runtime.from_config(tmp_path / "granules.toml") as rt:
        assert round_trip(rt) == ["hello"]
    login = {"user": "bob", "password_file": tmp_path / "password"}
    assert "certificate verify failed" in refusal(on(server, **login))
    tls = {"ca_file": cert, "cert_file": cert, "key_file": key}
    assert "refused the credentials" in refusal(on(server, **login, **tls))
    assert "cannot connect" in refusal(on(server, **login, ca_file=cert))
    assert SECRET not in caplog.text


def test_a_token_comes_from_the_environment(serve, on, tmp_path, monkeypatch):
    server = serve(f'authorization {{token: "{SECRET}"}}')
    assert "refused the credentials, or needs some" in refusal(on(server))
    assert "variable that is not set" in refusal(on(server, token_env=SECRET))
    monkeypatch.setenv("PLANT_TOKEN", SECRET + "!")
    assert "refused the credentials" in refusal(on(server, token_env="PLANT_TOKEN"))
    monkeypatch.setenv("PLANT_TOKEN", SECRET)
    plain = refusal(on(server, token_env="PLANT_TOKEN", ca_file=certify(tmp_path)[0]))
    assert "secure connection" in plain
    with Runtime(nodes=1, streams=on(server, token_env="PLANT_TOKEN")) as rt:
        assert round_trip(rt) == ["hello"]


def test_a_server_that_cannot_serve_says_why(serve, on):
    dead, plain, good = serve(), serve(jetstream=False), serve()
    dead.kill()
    assert refusal(on(dead)) == f"cannot connect to NATS at {dead.url}: the connection was refused"
    assert "JetStream is not on there" in refusal(on(plain, timeout=1))
    good.outside(lambda js: js.add_stream(name="Q", subjects=["q.>"], retention="workqueue"))
    assert "does not have the subjects granules.>" in refusal(on(good, stream="Q"))
    assert "retention 'limits'" in refusal(on(good, stream="Q", prefix="q"))
    with Runtime(nodes=1, transport="inproc", streams=on(dead, good)) as rt:
        assert round_trip(rt) == ["hello"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"servers": f"nats://ann:{SECRET}@127.0.0.1:1"}, "no password or token in them"),
        ({"servers": []}, "needs servers"),
        ({"password": SECRET}, "use password_file or password_env"),
        ({"server": "x"}, "did you mean 'servers'"),
        ({"user": "ann"}, "user goes with"),
        ({"timeout": 500}, "from 1 to 100 s"),
        ({"prefix": "a.*"}, "plain subject"),
        ({"broker": "nat"}, "did you mean 'nats'"),
        ({"broker": None}, "names its broker"),
    ],
)
def test_bad_options_are_refused_without_showing_a_secret(options, message):
    assert message in refusal({"broker": "nats", "servers": "127.0.0.1:1", **options})


@pytest.mark.usefixtures("as_installed")
def test_without_the_extra_the_plugin_loads_and_names_the_install_command(monkeypatch):
    script = (
        "import sys; sys.modules['nats'] = None; from granules_apps.cli import main\n"
        "sys.argv = ['granules', 'plugins']; main()"
    )
    listed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert listed.returncode == 0
    assert "nats" in listed.stdout
    assert "broken" not in listed.stdout
    monkeypatch.setitem(sys.modules, "nats", None)
    with pytest.raises(DatasetError, match=r'pip install "\.\[nats\]"'):
        Runtime(streams={"broker": "nats", "servers": "127.0.0.1:1"})
