import json
import re
import uuid

from tests.support.traffic import answer, body, get, in_parallel, wait_until


def json_schema_counts(cluster):
    return get(cluster, "/status").json()["cache"]["json_schema"]


def test_two_replicas_serve_a_costly_grammar_that_was_compiled_once(cluster):
    # Each alphabet takes more walks of the vocabulary, and adds little to the compiled form.
    patterns = {mark: f"^[a-z {mark}]{{1,12}}$" for mark in "012345"}
    patterns[uuid.uuid4().hex[:8]] = patterns.pop("0")
    texts = {name: {"type": "string", "pattern": one} for name, one in patterns.items()}
    schema = {"type": "object", "properties": texts, "required": list(texts)}
    schema["additionalProperties"] = False
    before = json_schema_counts(cluster)

    def note(number):
        request = body("tiny-glm", json_schema=schema, max_tokens=400, seed=number)
        reply = answer(cluster, request, {"x-session-id": f"session-{number}"})
        return json.loads(reply["choices"][0]["message"]["content"])

    for written in in_parallel(note, range(16), threads=16):
        assert all(re.fullmatch(pattern, written[name]) for name, pattern in patterns.items())

    def growth(count):
        return json_schema_counts(cluster)[count] - before[count]

    wait_until(lambda: growth("engine_loads") + growth("engine_compiles") >= 2, 30)
    assert (growth("compiles"), growth("engine_loads"), growth("engine_compiles")) == (1, 2, 0)
