"""The HTTP client's handling of connections, TLS and the environment."""

import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gridgate import Client, Job, Task
from gridgate.errors import InvalidInput, Unavailable
from tests.harness.system import find_free_port
from tests.integration.web.server import WebServer


class ScriptedHandler(BaseHTTPRequestHandler):
    """Records each request, and performs the next of `server.actions`. The default is to respond with `[]`."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.client_ports.append(self.client_address[1])
        self.server.authorizations.append(self.headers["Authorization"])
        action = self.server.actions.pop(0) if self.server.actions else "respond"
        if action == "disconnect":
            self.close_connection = True
            return
        self.send_response(307 if action == "redirect" else 200)
        self.send_header("Location", "/elsewhere")
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"[]")

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.actions, server.client_ports, server.authorizations = [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def client(mock_server):
    return Client(mock_server.url, token="secret")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_connection_is_reused_and_a_forked_child_opens_its_own(mock_server, client, monkeypatch):
    monkeypatch.setattr("gridgate.client.http.CLIENT_KEEP_ALIVE_SECONDS", 60)
    client.service.nodes()
    if (pid := os.fork()) == 0:
        try:
            client.service.nodes()
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    client.service.nodes()
    before_fork, in_child, after_fork = mock_server.client_ports
    assert before_fork == after_fork != in_child


def test_a_read_is_repeated_once_after_a_disconnect(mock_server, client):
    mock_server.actions += ["respond", "disconnect", "respond", "disconnect", "disconnect"]
    assert client.service.nodes() == client.service.nodes() == []
    with pytest.raises(Unavailable):
        client.service.nodes()
    assert len(mock_server.client_ports) == 5


def test_a_submission_is_not_repeated_after_a_disconnect(mock_server, client):
    mock_server.actions += ["respond", "disconnect"]
    client.service.nodes()
    with pytest.raises(Unavailable, match="may have taken effect"):
        client.submit(Job(tasks=[Task("true")]))
    assert len(mock_server.client_ports) == 2


def test_a_redirect_is_not_followed(mock_server, client):
    mock_server.actions.append("redirect")
    with pytest.raises(Unavailable, match="307"):
        client.service.nodes()
    assert len(mock_server.client_ports) == 1


def test_proxies_netrc_and_url_credentials_are_ignored(mock_server, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login user password other\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{find_free_port()}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    Client(mock_server.url.replace("//", "//user:other@"), token="secret").service.nodes()
    assert mock_server.authorizations == ["Bearer secret"]


def test_a_service_that_has_connected_can_be_pickled(client):
    client.service.nodes()
    assert pickle.loads(pickle.dumps(client.service)).nodes() == []


@pytest.mark.parametrize("url", ["http://", "http://127.0.0.1:99999", "http://127.0.0.1:x", "http://[::1"])
def test_a_malformed_url_is_invalid_input(url):
    with pytest.raises(InvalidInput, match="url"):
        Client(url, token="secret").service.nodes()


def test_a_refused_connection_gives_a_one_line_error():
    with pytest.raises(Unavailable, match=r"^Cannot reach the HTTP API at 127.0.0.1:\d+: .*refused.$"):
        Client(f"http://127.0.0.1:{find_free_port()}", token="secret").service.reload()


def test_threads_that_share_a_client_get_their_own_replies(server, create_client):
    service = create_client("user1").service
    references = [str(number) for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(service.find, references)) == list(range(200))


def test_a_submission_larger_than_the_body_limit_is_split(create_client, monkeypatch):
    monkeypatch.setattr("gridgate.client.http.MAX_FILE_BYTES", 25_000)
    service = create_client("user1").service
    send, body_sizes = service._send, []

    def record_body_size(request, body):
        body_sizes.append(len(body))
        return send(request, body)

    monkeypatch.setattr(service, "_send", record_body_size)
    receipts = service.submit([Job(tasks=[Task("x" * 10_000)], template="Absent")] * 5, [None] * 5)
    assert len({receipt.id for receipt in receipts}) == 5
    assert len(body_sizes) == 3 and max(body_sizes) <= 25_000


def test_a_submission_succeeds_after_the_server_restarts(server, monkeypatch):
    monkeypatch.setattr("gridgate.client.http.CLIENT_KEEP_ALIVE_SECONDS", 600)
    second_server = WebServer(server.cluster)
    client = Client(second_server.url, token=second_server.local_token)
    job = Job(tasks=[Task("true")])
    first = client.submit(job)
    second_server.process.restart()
    second_server.wait_until_listening()
    assert client.submit(job).id == first.id + 1
    second_server.process.kill()


def test_https_verifies_the_certificate_and_trusts_ssl_cert_file(server, tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    options = "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *options.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls_server = WebServer(server.cluster, {"GRIDGATE_WEB_CERTIFICATE": str(certificate), "GRIDGATE_WEB_KEY": str(key)})
    url = tls_server.url.replace("http:", "https:")
    with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
        Client(url, token=tls_server.local_token).service.whoami()
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert Client(url, token=tls_server.local_token).service.whoami().name == tls_server.local_user
    tls_server.process.kill()


def test_each_transport_imports_only_its_own_libraries(server):
    script = (
        "import sys, gridgate; gridgate.Client(sys.argv[1], token=sys.argv[2]).service.nodes(); print(*sys.modules)"
    )

    def list_modules(url):
        argv = [sys.executable, "-c", script, url, server.local_token]
        return set(subprocess.check_output(argv, env=server.cluster.env, text=True).split())

    watched = {"httpx", "redis", "gridgate.store", "rich"}
    assert list_modules(server.url) & watched == {"httpx"}
    assert list_modules(server.cluster.url) & watched == {"redis", "gridgate.store"}
