"""An external Redis server, which runs outside any cluster's home directory."""

import subprocess
from contextlib import contextmanager

from gridgate.embedded.redis_server import find_redis_server
from tests.harness import wait_until

PASSWORD = "s3cret-word"
DURABILITY_OPTIONS = ("--appendonly", "yes", "--appendfsync", "always")


def create_certificate(directory, name, *addresses):
    """Create a self-signed certificate for the IP `addresses`, and return the paths of its key and certificate."""
    key, cert = directory / f"{name}.key", directory / f"{name}.crt"
    alt_names = ",".join(f"IP:{address}" for address in addresses)
    request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN={name}"
    request += f" -addext subjectAltName={alt_names}"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    return key, cert


def build_tls_options(port, key, cert):
    return ("--port", 0, "--tls-port", port, "--tls-key-file", key, "--tls-cert-file", cert, "--tls-auth-clients", "no")


@contextmanager
def run_external_redis(directory, *options, prefix=()):
    """Run Redis with its data in `directory`. `prefix` is a wrapper command, such as `ip netns exec NAME`."""
    log = directory / "redis.log"
    log.write_text("")
    base_options = ["--dir", directory, "--logfile", log, "--save", "", "--bind", "127.0.0.1"]
    argv = [*prefix, find_redis_server(), *base_options, *options]
    with subprocess.Popen(list(map(str, argv))) as server:
        try:
            wait_until(lambda: "ready to accept" in log.read_text().lower() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            yield server
        finally:
            server.kill()
