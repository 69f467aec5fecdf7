"""A tenant's models, its salt and priority, and what it may see."""

import asyncio

from guiderail.deployments.claims import PLAIN, Claim
from tests.support.tenant_ingresses import two_ingresses, until

NAMING_A_MODEL = {
    "/v1/chat/completions": {},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/messages": {},
    "/v1/messages/count_tokens": {},
    "/v1/responses": {"input": "Hi"},
    "/v1/responses/input_tokens": {"input": "Hi"},
    "/tokenize": {},
    "/detokenize": {"tokens": [500]},
}


async def test_a_tenant_reaches_only_its_models_by_any_name_and_route(tmp_path):
    tenants = {"a": {"models": ["m"]}, "b": {"models": ["route"]}, "c": {"models": []}}
    allowed = {"a": {"m", "m-alias"}, "b": {"route"}, "c": set()}
    async with two_ingresses(tmp_path, None, **tenants) as front:
        one = front.ingresses[0]
        for tenant, names in allowed.items():
            listed = (await one.get(tenant, "/v1/models")).json()["data"]
            assert [card["id"] for card in listed] == tenants[tenant]["models"]
            for model in ("m", "m-alias", "next", "route", "nobody"):
                replies = [await one.get(tenant, f"/v1/models/{model}")]
                for path, fields in NAMING_A_MODEL.items():
                    replies.append(await one.ask(tenant, path, model=model, **fields))
                assert {reply.status_code for reply in replies} == {200 if model in names else 404}
                assert not any("dark" in reply.text for reply in replies)
        assert len((await one.get("plain", "/v1/models")).json()["data"]) == 4
        assert (await one.ask("a", "/tokenize", model=None)).status_code == 200


async def test_a_route_brings_its_arms_but_only_a_listed_one_can_be_pinned(tmp_path):
    async with two_ingresses(tmp_path, None, a={"models": ["route", "next"]}) as front:
        one = front.ingresses[0]
        for arm, status in {"next": 200, "m": 403, "dark": 403, "nobody": 403}.items():
            for path in ("/v1/chat/completions", "/tokenize"):
                reply = await one.ask("a", path, model="route", headers={"x-guiderail-arm": arm})
                assert reply.status_code == status
        replies = [await one.ask("a", model="route", user=f"{user}") for user in range(12)]
        assert {reply.headers["x-guiderail-arm"] for reply in replies} == {"m", "next"}


async def test_no_two_tenants_share_a_salt_or_a_mark_whatever_salt_they_send(tmp_path):
    async with two_ingresses(tmp_path, None, a={}, b={}) as front:

        async def sent(tenant, salt=None, ingress=0):
            await front.ingresses[ingress].ask(tenant, cache_salt=salt)
            request = front.engines.requests[-1][1]
            return request.sampling.cache_salt, request.conversation_mark

        own = await sent("a")
        assert own == await sent("a", ingress=1)
        assert [(await sent("plain", salt))[0] for salt in (None, "x")] == [None, "x"]
        tenants, salts = ("a", "b", "unlisted", "plain"), (None, "x", own[0], f"tenant::{own[0]}")
        seen = [await sent(tenant, salt) for tenant in tenants for salt in salts]
        assert [len(set(column)) for column in zip(*seen, strict=True)] == [16, 16]


async def test_a_request_can_lower_its_class_and_not_raise_it(tmp_path):
    async with two_ingresses(tmp_path, None, a={"share": 3}, b={"priority": "batch"}) as front:
        for tenant, tier, claim in [
            ("a", "priority", Claim("a", 3)),
            ("a", "flex", Claim("a", 3, is_batch=True)),
            ("b", "priority", Claim("b", is_batch=True)),
            ("plain", None, PLAIN),
        ]:
            for path in ("/v1/chat/completions", "/v1/responses", "/v1/completions"):
                fields = NAMING_A_MODEL[path] | {"service_tier": tier}
                assert (await front.ingresses[0].ask(tenant, path, **fields)).is_success
                assert front.engines.requests[-1][1].claim == claim


async def test_status_and_usage_show_a_tenant_nothing_of_another(tmp_path, redis):
    async with two_ingresses(tmp_path, redis.url, a={"models": ["m"]}, secret={}) as front:
        one, two = front.ingresses
        await one.ask("secret")
        alone = (await two.get("a", "/status")).json()
        front.engines.holds_at = 1
        asked = [asyncio.create_task(one.ask(tenant)) for tenant in ("secret", "plain")]
        await until(lambda: front.engines.held.total() == 2)
        assert (await two.get("a", "/status")).json() == alone
        assert (list(alone["models"]), alone["arms"]) == (["m"], [])
        for tenant, shown in {"plain": {"(none)"}, "ops": {"secret", "(none)"}}.items():
            (replica,) = (await two.get(tenant, "/status")).json()["models"]["m"]["replicas"]
            assert (replica["tenants"], replica["running"]) == (dict.fromkeys(shown, 1), 2)
            assert ("secret" in str(replica)) == (tenant == "ops")
        front.engines.go_on.set()
        await asyncio.gather(*asked)
        assert [*await two.usage("a"), *await two.usage("plain")] == ["a", "(none)"]
        assert list(await two.usage("ops")) == ["(none)", "a", "ops", "secret"]
