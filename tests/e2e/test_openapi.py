"""A seeded schemathesis run over the OpenAPI page that the cluster serves."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from tests.support.sdks import QUESTION, http_client

SERVABLE = {
    "/v1/chat/completions": {"messages": QUESTION},
    "/v1/responses": {"input": QUESTION},
    "/v1/responses/compact": {"input": QUESTION, "enable_thinking": False, "regex": "a"},
    "/v1/responses/input_tokens": {"input": QUESTION},
    "/v1/messages": {"messages": QUESTION},
    "/v1/messages/count_tokens": {"messages": QUESTION},
    "/v1/completions": {"prompt": "High tide"},
    "/tokenize": {"prompt": "High tide"},
    "/detokenize": {"tokens": [1]},
}
BRIEF = {"model": "tiny-glm", "max_completion_tokens": 2}


@pytest.fixture(scope="module")
def page(cluster):
    with http_client(cluster) as http:
        return schemathesis.openapi.from_dict(http.get("/openapi.json").json())


def send(cluster, case):
    response = case.call(base_url=cluster.url, headers={"x-api-key": cluster.api_key}, timeout=120)
    checks = [not_a_server_error]
    if not response.headers["content-type"][0].startswith("text/event-stream"):
        checks.append(response_schema_conformance)
    case.validate_response(response, checks=checks)
    return response.status_code


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
def test_no_request_gets_a_server_error(cluster, page, mode):
    for result in page.get_all_operations():
        operation = result.ok()
        if mode.is_negative and operation.path not in (*SERVABLE, "/v1/feedback"):
            continue

        @settings(
            max_examples=6 if operation.path in SERVABLE else 2,
            derandomize=True,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy(generation_mode=mode))
        def fuzz(case):
            send(cluster, case)
            # A made-up model is refused at once, so a few fields go on in a request that is served.
            if case.path in SERVABLE and isinstance(case.body, dict):
                case.headers.clear()
                fields = dict(list(case.body.items())[:4])
                case.body = SERVABLE[case.path] | fields | BRIEF
                send(cluster, case)

        fuzz()


@pytest.mark.parametrize("path", SERVABLE)
def test_a_real_response_is_as_the_page_describes_it(cluster, page, path):
    case = page[path]["POST"].Case(body=SERVABLE[path] | BRIEF, media_type="application/json")
    assert send(cluster, case) == 200
