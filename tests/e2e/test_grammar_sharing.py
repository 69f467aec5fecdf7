import json
import uuid

from tests.support.traffic import answer, body, get, in_parallel, wait_until


def json_schema_counts(cluster):
    return get(cluster, "/status").json()["cache"]["json_schema"]


def test_two_replicas_serve_a_costly_grammar_that_was_compiled_once(cluster):
    text = {"type": "string", "maxLength": 40}
    schema = {"type": "object", "properties": {"note": text}, "required": ["note"]}
    schema |= {"additionalProperties": False, "title": str(uuid.uuid4())}
    before = json_schema_counts(cluster)

    def note(number):
        request = body("tiny-glm", json_schema=schema, max_tokens=200, seed=number)
        reply = answer(cluster, request, {"x-session-id": f"session-{number}"})
        return json.loads(reply["choices"][0]["message"]["content"])["note"]

    assert all(len(one) <= 40 for one in in_parallel(note, range(16), threads=16))

    def growth(name):
        return json_schema_counts(cluster)[name] - before[name]

    wait_until(lambda: growth("engine_loads") + growth("engine_compiles") >= 2, 30)
    assert (growth("compiles"), growth("engine_loads"), growth("engine_compiles")) == (1, 2, 0)
