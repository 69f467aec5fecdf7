"""Plain HTTP requests to a test cluster, for tests that look at statuses, headers and timing."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event, Thread

import httpx
from prometheus_client.parser import text_string_to_metric_families

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
_http = httpx.Client(timeout=300, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def body(model, text="Go.", **fields):
    messages = [{"role": "user", "content": text}]
    return {"model": model, "messages": messages, "max_tokens": 4} | NO_THINKING | fields


def endless(model, **fields):
    return body(model, max_tokens=4000, ignore_eos=True) | fields


def function(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def numbered_list(length):
    """A schema that only an answer with nothing lost and nothing repeated can fit."""
    rows = [{"enum": [f"{row} high", f"{row} low"]} for row in range(length)]
    items = {"type": "array", "prefixItems": rows, "items": False, "minItems": length}
    return {"type": "object", "properties": {"rows": items}, "required": ["rows"]} | {
        "additionalProperties": False
    }


def _authorized(cluster, headers=None):
    return {"Authorization": f"Bearer {cluster.api_key}"} | (headers or {})


def post(cluster, request, headers=None):
    url = f"{cluster.url}/v1/chat/completions"
    return _http.post(url, json=request, headers=_authorized(cluster, headers))


def answer(cluster, request, headers=None):
    response = post(cluster, request, headers)
    assert response.status_code == 200, response.text
    return response.json()


def get(cluster, path):
    return _http.get(cluster.url + path, headers=_authorized(cluster))


def loads(cluster, model):
    return get(cluster, "/status").json()["models"][model]["replicas"]


def in_flight(cluster, model):
    return sum(load["running"] + load["queued"] for load in loads(cluster, model))


def in_parallel(work, inputs, threads=8):
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, inputs))


@contextmanager
def steady_traffic(cluster, request, clients=1, pause_s=0.3):
    """Sends `request()` again and again over kept connections, as an SDK does, but never retries.

    Each must be answered. Yields a growing list of the times of the answers.
    """
    answered, enough = [], Event()

    def ask():
        with httpx.Client(headers=_authorized(cluster), timeout=300, trust_env=False) as client:
            for _ in range(5000):
                response = client.post(f"{cluster.url}/v1/chat/completions", json=request())
                assert response.status_code == 200, response.text
                answered.append(time.time())
                if enough.wait(pause_s):
                    return

    with ThreadPoolExecutor(clients) as pool:
        asking = [pool.submit(ask) for _ in range(clients)]
        try:
            yield answered
        finally:
            enough.set()
            for one in asking:
                one.result()


def wait_until(condition, timeout_s=240):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s"
        time.sleep(0.3)
    return result


def metric(cluster, name, **labels):
    lines = [line for line in cluster.metrics().splitlines() if line.startswith(f"ray_{name}{{")]
    families = text_string_to_metric_families("\n".join(lines))
    samples = [sample for family in families for sample in family.samples]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


class Stream:
    """A streamed request, read in the background."""

    def __init__(self, cluster, request, headers=None):
        self.chunks = []
        self.response = None
        self.done = False
        self._leaving = Event()
        request = request | {"stream": True, "stream_options": {"include_usage": True}}
        self._reader = Thread(target=self._read, args=(cluster, request, headers), daemon=True)
        self._reader.start()

    def _read(self, cluster, request, headers):
        url, headers = f"{cluster.url}/v1/chat/completions", _authorized(cluster, headers)
        with _http.stream("POST", url, json=request, headers=headers) as self.response:
            for line in self.response.iter_lines():
                if self._leaving.is_set():
                    return
                if line == "data: [DONE]":
                    self.done = True
                elif line.startswith("data: "):
                    self.chunks.append(json.loads(line.removeprefix("data: ")))

    @property
    def running(self):
        return self._reader.is_alive()

    def leave(self):
        self._leaving.set()
        self._reader.join(60)

    def ended(self):
        self._reader.join(300)
        assert not self.running
        return self

    def finished(self):
        """Waits for an end without an error."""
        assert self.ended().response.status_code == 200
        assert self.done and not any("error" in chunk for chunk in self.chunks), self.chunks[-2:]
        return self

    @property
    def finish_reason(self):
        return self._choices()[-1]["finish_reason"]

    @property
    def content(self):
        return "".join(choice["delta"].get("content") or "" for choice in self._choices())

    @property
    def arguments(self):
        calls = [call for one in self._choices() for call in one["delta"].get("tool_calls", [])]
        return "".join(call["function"].get("arguments", "") for call in calls)

    def _choices(self):
        return [choice for chunk in self.chunks for choice in chunk.get("choices", [])]
