"""A real redis-server on loopback, for one test to stop, hang and restart."""

import signal
import socket
import subprocess
import time
from pathlib import Path

import redis


class RedisServer:
    def __init__(self, folder, *, password=None, tls=False, mode=None):
        port = _free_port()
        self._command = ["redis-server", "--bind", "127.0.0.1", "--save", "", "--dir", str(folder)]
        self._process = None
        query = ""
        if mode == "cluster":
            self._command += ["--cluster-enabled", "yes", "--cluster-port", str(_free_port())]
        if mode == "sentinel":
            (config := Path(folder, "sentinel.conf")).touch()
            self._command[1:] = [config, "--sentinel", "--bind", "127.0.0.1"]
        if password:
            self._command += ["--requirepass", password]
        if tls:
            certificate, key = _self_signed(folder)
            self._command += ["--port", "0", "--tls-port", str(port), "--tls-auth-clients", "no"]
            self._command += ["--tls-cert-file", certificate, "--tls-key-file", key]
            query = f"?ssl_ca_certs={certificate}"
        else:
            self._command += ["--port", str(port)]
        login = f":{password}@" if password else ""
        self.url = f"{'rediss' if tls else 'redis'}://{login}127.0.0.1:{port}/0{query}"
        self.client = redis.Redis.from_url(self.url)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self.client.close()

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + 30
        while True:
            try:
                self.client.ping()
                return
            except redis.ConnectionError:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    self.stop()
                    raise
                time.sleep(0.005)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def hang(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def keys(self, pattern="*"):
        return sorted(key.decode() for key in self.client.keys(pattern))


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _self_signed(folder):
    certificate, key = f"{folder}/redis.crt", f"{folder}/redis.key"
    request = "openssl req -x509 -nodes -days 1 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    names = ["-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-out", certificate, "-keyout", key]
    subprocess.run([*request.split(), *names, *files], check=True, capture_output=True)
    return certificate, key
