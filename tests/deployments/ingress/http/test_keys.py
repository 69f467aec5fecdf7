"""Who holds a key: the lines of the keys file, and what each may read."""

import pytest

from guiderail.deployments.settings import API_KEYS_VARIABLE, OPERATOR_KEY_VARIABLE

FILE = """
sk-a # team a
sk-s search
sk-t\tsearch\t# its second key
sk-o ops
sk-u unlisted
sk#hash
three plain words
two wörds
sk-twice
sk-twice search
"""


@pytest.fixture
def caller_with(api, tmp_path, monkeypatch):
    monkeypatch.setenv(API_KEYS_VARIABLE, "sk-env,sk-s")
    monkeypatch.setenv(OPERATOR_KEY_VARIABLE, "sk-up")
    (tmp_path / "keys").write_text(FILE)
    tenants = {"search": {}, "ops": {"admin": True}}
    api.configure(auth={"keys_file": str(tmp_path / "keys")}, tenants=tenants)

    async def ask(key):
        response = await api.chat(headers={"x-api-key": key.encode()})
        return api.pipeline.caller if response.status_code != 401 else None

    return ask


async def test_a_line_names_its_tenant_and_may_have_a_comment(caller_with):
    named = {"sk-s": "search", "sk-t": "search", "sk-twice": "search", "sk-u": "unlisted"}
    for key, tenant in (named | {"sk-a": None, "sk-env": None}).items():
        assert (await caller_with(key)).tenant == tenant


async def test_a_key_with_a_space_or_a_hash_still_works_whole(caller_with):
    for key in ("sk#hash", "three plain words", "two wörds", "sk-a # team a", "sk-u unlisted"):
        assert (await caller_with(key)).tenant is None
    for part in ("sk", "three", "two", "search", "sk-s search", "sk-t\tsearch\t# its second key"):
        assert await caller_with(part) is None


async def test_only_admins_and_the_operator_read_another_tenant(caller_with):
    everyone = ["search", "ops", None]
    reads = {"sk-s": ["search"], "sk-a": [None], "sk-u": []}
    for key, expected in (reads | dict.fromkeys(("sk-o", "sk-env", "sk-up"), everyone)).items():
        assert list(filter((await caller_with(key)).may_read, everyone)) == expected


async def test_a_tenants_keys_share_its_stored_responses(api, caller_with):
    stored = (await api.responses(headers={"x-api-key": "sk-s"})).json()["id"]
    for key, status in {"sk-t": 200, "sk-o": 404, "sk-a": 404, "sk-env": 404}.items():
        fetched = await api.http.get(f"/v1/responses/{stored}", headers={"x-api-key": key})
        assert fetched.status_code == status
