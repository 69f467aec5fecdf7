import json
import uuid

from tests.support.traffic import answer, body, get, in_parallel, wait_until


def json_schema_counts(cluster):
    return get(cluster, "/status").json()["cache"]["json_schema"]


def test_two_replicas_serve_a_costly_grammar_that_was_compiled_once(cluster):
    text = {"type": "string", "maxLength": 40}
    name = uuid.uuid4().hex[:8]
    schema = {"type": "object", "properties": {name: text}, "required": [name]}
    schema["additionalProperties"] = False
    before = json_schema_counts(cluster)

    def note(number):
        request = body("tiny-glm", json_schema=schema, max_tokens=400, seed=number)
        reply = answer(cluster, request, {"x-session-id": f"session-{number}"})
        return json.loads(reply["choices"][0]["message"]["content"])[name]

    assert all(len(one) <= 40 for one in in_parallel(note, range(16), threads=16))

    def growth(count):
        return json_schema_counts(cluster)[count] - before[count]

    wait_until(lambda: growth("engine_loads") + growth("engine_compiles") >= 2, 30)
    assert (growth("compiles"), growth("engine_loads"), growth("engine_compiles")) == (1, 2, 0)
