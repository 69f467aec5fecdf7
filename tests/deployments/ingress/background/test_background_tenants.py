import pytest

from guiderail.deployments.claims import Claim
from tests.support.ingress_pair import CONTEXT, until

SEARCH, ALSO_SEARCH, EVALS = ({"x-api-key": key} for key in ("sk-1", "sk-2", "sk-3"))


@pytest.fixture
def limit_search(site, tmp_path):
    (keys := tmp_path / "keys").write_text("sk-1 search\nsk-2 search\nsk-3 evals")

    def configure(**search):
        auth, tenants = {"keys_file": str(keys)}, {"search": search}
        return site.configure(auth=auth, tenants=tenants, redis_url=site.redis.url)

    return configure


async def handed_over(site):
    """Gives a response of two tokens so far, and the ingress that has taken it over."""
    site.allowed, first = 2, await site.ingress()
    response_id = await first.begun(SEARCH)
    await until(lambda: site.written == 2)
    await first.writers.hand_over()
    heir = await site.ingress()
    await until(lambda: heir.engines.open)
    return response_id, heir


async def test_it_is_its_tenants_alone_and_is_counted_once(site, limit_search):
    await limit_search(share=3, priority="batch")
    response_id, heir = await handed_over(site)
    for method, rest in [("GET", ""), ("GET", "?stream=true"), ("POST", "/cancel"), ("DELETE", "")]:
        assert (
            await heir.http.request(method, response_id + rest, headers=EVALS)
        ).status_code == 404
    site.allowed = CONTEXT
    used = (await heir.events(response_id, ALSO_SEARCH))[-1]["response"]["usage"]

    (_, before), (_, after) = site.requests
    assert before.claim == after.claim == Claim("search", 3, is_batch=True)
    assert before.sampling.cache_salt == after.sampling.cache_salt == "tenant:search:"
    (record,) = await until(site.runs)
    assert (record.tenant, record.response_id) == ("search", response_id)
    usage = (await site.all[0].http.get("http://api/usage", headers=SEARCH)).json()["tenants"]
    counted = [usage["search"][name] for name in ("requests", "prompt_tokens", "completion_tokens")]
    assert counted == [1, used["input_tokens"], used["output_tokens"]]


async def test_it_holds_a_place_of_its_tenants_wherever_it_runs(site, limit_search):
    await limit_search(limits={"concurrent": 1})
    response_id, heir = await handed_over(site)
    assert (await heir.create(SEARCH)).json()["error"]["code"] == "rate_limit_exceeded"
    await heir.http.post(f"{response_id}/cancel", headers=SEARCH)
    await until(lambda: not heir.writers)
    await heir.begun(SEARCH)


async def test_a_takeover_needs_no_quota(site, limit_search):
    await limit_search(limits={"requests_per_minute": 1, "tokens_per_minute": 1})
    response_id, heir = await handed_over(site)
    assert (await heir.create(SEARCH)).status_code == 429
    site.allowed = CONTEXT
    assert (await heir.events(response_id, SEARCH))[-1]["type"] == "response.completed"
