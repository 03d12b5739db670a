"""TLS, mutual TLS and the token, with real certificates."""

import logging
import shutil
import subprocess
import time
import traceback

import mla_client
import pytest
from mla_client import Tls
from reference import prefilled, step

TOKEN = "correct-horse-battery"


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pki")

    def issue(name, issuer=None, host=None):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        command += f" -subj /CN={name} -keyout {name}.key -out {name}.pem"
        if issuer:
            command += f" -CA {issuer}.pem -CAkey {issuer}.key -addext basicConstraints=CA:FALSE"
        if host:
            command += f" -addext subjectAltName={host}"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)

    issue("ca")
    issue("other-ca")
    issue("server", "ca", "DNS:localhost")
    issue("by-ip", "ca", "IP:127.0.0.1")
    issue("client", "ca")
    issue("stranger", "other-ca")
    return folder


def tls_flags(pki, name="server"):
    return f"--tls-cert={pki}/{name}.pem", f"--tls-key={pki}/{name}.key"


def by_name(server):
    return server.address.replace("127.0.0.1", "localhost")


def assert_serves(client):
    sequence, rows = prefilled(client, 5)
    step(client, [sequence], [rows])


def assert_refused(client):
    with pytest.raises(mla_client.Unavailable):
        client.info()


def test_tls_verifies_the_authority_and_the_name(connect, start_server, pki):
    server, trusting = start_server(*tls_flags(pki)), Tls(pki / "ca.pem")
    assert_serves(connect(by_name(server), tls=trusting))
    assert_serves(connect(server, tls=Tls(pki / "ca.pem", server_name="localhost")))
    assert_serves(connect(start_server(*tls_flags(pki, "by-ip")), tls=trusting))
    assert_refused(connect(server, tls=trusting))
    assert_refused(connect(by_name(server), tls=Tls(pki / "ca.pem", server_name="mla.test")))
    assert_refused(connect(by_name(server), tls=Tls(pki / "other-ca.pem")))
    assert_refused(connect(by_name(server), tls=Tls()))
    assert_refused(connect(by_name(server)))


def test_mutual_tls_with_a_token(connect, start_server, pki, folder, transport):
    (folder / "token").write_text(f"{TOKEN}\r\nanother\n")
    flags = f"--tls-client-ca={pki}/ca.pem", f"--token-file={folder}/token"
    address = by_name(start_server(*tls_flags(pki), *flags))
    options = {"token_file": folder / "token", "transport": transport}
    assert_refused(connect(address, tls=Tls(pki / "ca.pem"), **options))

    def hold(name):
        for suffix in ("pem", "key"):
            shutil.copy(pki / f"{name}.{suffix}", folder / f"mine.{suffix}")

    hold("stranger")
    tls = Tls(pki / "ca.pem", folder / "mine.pem", folder / "mine.key")
    client = connect(address, tls=tls, **options)
    assert_refused(client)
    hold("client")
    assert_serves(client)


def test_a_wrong_token_is_refused_and_never_shown(connect, start_server, folder, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    (folder / "token").write_text(TOKEN)
    (folder / "wrong").write_text(f"{TOKEN}-staple")
    (folder / "binary").write_text(f"{TOKEN}\0")
    server = start_server(f"--token-file={folder}/token")
    shown = []
    for kind, token_file in [
        (mla_client.Unauthenticated, None),
        (mla_client.Unauthenticated, folder / "wrong"),
        (mla_client.InvalidRequest, folder / "binary"),
        (mla_client.InvalidRequest, TOKEN),
    ]:
        with pytest.raises(kind) as caught:
            connect(server, token_file=token_file).sequence()
        shown += traceback.format_exception(caught.value)
    assert TOKEN not in "".join([*shown, caplog.text, *capfd.readouterr(), server.log.read_text()])


def test_a_replaced_token_is_picked_up(connect, start_server, folder, transport):
    for name in ("token", "old"):
        (folder / name).write_text(TOKEN)
    server = start_server(f"--token-file={folder}/token")
    client = connect(server, token_file=folder / "token", transport=transport)
    sequence, rows = prefilled(client, 5)
    [rows] = step(client, [sequence], [rows])

    (folder / "new").write_text("another")
    (folder / "new").replace(folder / "token")
    stale, deadline = connect(server, token_file=folder / "old"), time.monotonic() + 60
    with pytest.raises(mla_client.Unauthenticated):
        while time.monotonic() < deadline:
            stale.info()
            time.sleep(0.05)
    step(client, [sequence], [rows])
    assert_serves(client)
