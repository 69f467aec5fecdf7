"""Faults of all but the engines: the controller, the proxy, Redis, and clients that stall."""

import json
import socket
import time
from contextlib import suppress

import httpx
import psutil
import pytest

from guiderail import limits
from tests.support.traffic import Stream, answer, body, endless, get, in_flight, wait_until


def named(cluster, start):
    found = []
    for process in cluster.processes():
        with suppress(psutil.NoSuchProcess):
            found += [process] if " ".join(process.cmdline()).startswith(start) else []
    return found


def connection(cluster):
    return socket.create_connection(("127.0.0.1", httpx.URL(cluster.url).port), timeout=60)


def test_a_client_that_leaves_frees_its_place_though_its_body_came_after_its_headers(cluster):
    request = json.dumps(endless("tiny-glm", max_tokens=8000)).encode()
    headers = (
        f"POST /v1/chat/completions HTTP/1.1\r\nhost: test\r\ncontent-length: {len(request)}\r\n"
        f"authorization: Bearer {cluster.api_key}\r\nx-request-id: leaves-early\r\n\r\n"
    )
    with connection(cluster) as client:
        client.sendall(headers.encode())
        time.sleep(0.3)
        client.sendall(request)
        wait_until(lambda: in_flight(cluster, "tiny-glm") == 1)
    wait_until(lambda: in_flight(cluster, "tiny-glm") == 0)
    assert wait_until(lambda: cluster.record("leaves-early"), 10)["outcome"] == "cancelled"


@pytest.mark.slow
def test_a_connection_that_stalls_in_its_request_line_is_closed(cluster):
    with connection(cluster) as client:
        client.sendall(b"POST /v1/chat/comp")
        client.settimeout(3 * limits.HEADERS_S)
        assert client.recv(100).startswith(b"HTTP/1.1 408")


def test_the_private_redis_is_restarted(cluster):
    [server] = [one for one in cluster.processes() if one.name() == "redis-server"]
    server.kill()

    def is_stored():
        request = {"model": "tiny-glm", "input": "Go.", "max_output_tokens": 2}
        headers = {"Authorization": f"Bearer {cluster.api_key}"}
        url = f"{cluster.url}/v1/responses"
        return httpx.post(url, json=request, headers=headers, timeout=60).json()["store"]

    wait_until(lambda: not server.is_running(), 30)
    wait_until(is_stored, 60)


@pytest.mark.slow
def test_while_the_proxy_restarts_no_client_hears_404(cluster):
    [manager] = named(cluster, "ray::HAProxyManager")
    for process in (*manager.children(), manager):
        process.kill()
    statuses = []
    for _ in range(6000):
        time.sleep(0.02)
        with suppress(httpx.TransportError):
            statuses.append(get(cluster, "/v1/models").status_code)
            if statuses[-1] == 200:
                break
    assert statuses[-1] == 200 and set(statuses) <= {200, 500, 503}


def test_a_new_controller_keeps_every_engine_and_its_streams(cluster):
    def engines():
        with suppress(httpx.HTTPError, KeyError):
            replicas = cluster.replicas("model-tiny-glm", "Engine")
            return {one["pid"] for one in replicas if one["state"] == "RUNNING"}

    before, stream = wait_until(engines), Stream(cluster, endless("tiny-glm", max_tokens=1500))
    wait_until(lambda: stream.chunks)
    [controller] = named(cluster, "ray::ServeController")
    controller.kill()

    wait_until(lambda: named(cluster, "ray::ServeController") not in ([], [controller]))
    assert wait_until(engines) <= before
    wait_until(lambda: engines() == before, 60)
    assert stream.finished().finish_reason == "length"
    assert answer(cluster, body("tiny-glm"))["choices"]
    assert "KV cache size" in cluster.logs(), "vLLM's own logs are kept"
