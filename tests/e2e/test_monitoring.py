import json
import uuid
from pathlib import Path

import promql_parser
from prometheus_client.parser import text_string_to_metric_families
from ruamel.yaml import YAML

from tests.support.replayed_api import PNG
from tests.support.traffic import answer, body, metric, post, wait_until

MONITORING = Path(__file__).parents[2] / "monitoring"


def queries():
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    for panel in dashboard["panels"]:
        yield from (one["expr"].replace("$__rate_interval", "1m") for one in panel["targets"])
    for group in YAML(typ="safe").load(MONITORING / "alerts.yaml")["groups"]:
        yield from (rule["expr"] for rule in group["rules"])


def series_read_by(node, grouped_by=()):
    """Each metric under a PromQL node, with every label that it is matched or grouped by."""
    match node:
        case promql_parser.VectorSelector():
            matched = [matcher.name for matcher in node.matchers.matchers]
            yield from ((node.name, label) for label in (None, *matched, *grouped_by))
        case promql_parser.MatrixSelector():
            yield from series_read_by(node.vector_selector, grouped_by)
        case promql_parser.AggregateExpr():
            yield from series_read_by(node.expr, node.modifier.labels)
        case promql_parser.BinaryExpr() | promql_parser.Call():
            for operand in getattr(node, "args", None) or (node.lhs, node.rhs):
                yield from series_read_by(operand, grouped_by)
        case _:
            assert isinstance(node, promql_parser.NumberLiteral), node


def exported(cluster):
    families = text_string_to_metric_families(cluster.metrics())
    samples = [sample for family in families for sample in family.samples]
    return {(sample.name, label) for sample in samples for label in (None, *sample.labels)}


def test_the_dashboard_and_the_alerts_read_only_what_is_exported(cluster):
    unseen = {
        series for query in queries() for series in series_read_by(promql_parser.parse(query))
    }
    assert ("ray_vllm_kv_cache_usage_perc", "model_name") in unseen

    def all_seen():
        # Ray drops a gauge that has not been set lately, and vLLM sets its own only as it works.
        answer(cluster, body("assistant", regex="[0-9]+"))
        unseen.difference_update(exported(cluster))
        return not unseen

    try:
        wait_until(all_seen, 40)
    finally:
        assert unseen == set()


def test_requests_are_counted_by_model_arm_and_constraint_type(cluster):
    labels = {"route": "assistant", "model": "tiny-k3", "constraint": "ebnf", "outcome": "ok"}
    before = metric(cluster, "guiderail_requests_total", **labels)
    answer(cluster, body("assistant", ebnf='root ::= "a"'), {"x-guiderail-arm": "tiny-k3"})
    wait_until(lambda: metric(cluster, "guiderail_requests_total", **labels) == before + 1, 40)


def test_what_is_left_out_of_a_prompt_is_counted_by_kind(cluster):
    labels = {"model": "tiny-glm", "kind": "image"}
    before = metric(cluster, "guiderail_left_out_total", **labels)
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
    request = body("tiny-glm", [image])
    request["messages"] += [{"role": "assistant", "content": "Yes."}, *body("")["messages"]]
    answer(cluster, request)
    wait_until(lambda: metric(cluster, "guiderail_left_out_total", **labels) == before + 1, 40)


def test_logs_hold_the_request_id_and_neither_the_key_nor_the_prompt(cluster):
    secret, request_id = uuid.uuid4().hex, f"trace-{uuid.uuid4().hex}"
    assert post(cluster, body("tiny-glm", secret, regex=f"({secret}")).status_code == 400
    response = post(cluster, body("tiny-glm", secret), {"x-request-id": request_id})
    assert response.headers["x-request-id"] == request_id
    assert wait_until(lambda: cluster.record(request_id), 20)["outcome"] == "ok"
    logs = cluster.logs()
    assert secret not in logs
    assert cluster.api_key not in logs
