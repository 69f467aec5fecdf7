"""Requests as real clients send them, and the status that each must get. Model-labelled."""

import json
from pathlib import Path

import pytest

from tests.support.sdks import MODELS, http_client
from tests.support.sse import documents

CASES = list(map(json.loads, Path(__file__).with_name("requests.jsonl").read_text().splitlines()))
TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


@pytest.fixture(scope="module")
def http(cluster):
    with http_client(cluster) as client:
        yield client


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_request(http, case, model):
    body, expected = case["body"] | {"model": model}, case["expect"]
    # Random weights write on to the end of the context.
    usual = "max_output_tokens" if case["path"] == "/v1/responses" else "max_tokens"
    limits = [key for key in TOKEN_LIMITS if key in body] or [usual] * (expected["status"] == 200)
    response = http.post(case["path"], json=body | dict.fromkeys(limits, 2))
    assert response.status_code == expected["status"], response.text
    if response.is_error:
        error = response.json()["error"]
        assert error["message"]
        assert error["param"].startswith(expected.get("param", ""))
    elif body.get("stream"):
        assert not any(event.get("error") for event in documents(response.content))
