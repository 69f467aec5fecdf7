"""Scores, the comparison and guards, over two ingresses and a real Redis."""

import asyncio
from html.parser import HTMLParser

import pytest

from guiderail.cluster.client.compare import comparison_page, print_comparison
from guiderail.deployments.ingress.record import Record, Seconds, Tokens
from guiderail.deployments.ingress.verdict.comparison import comparison, places
from guiderail.deployments.ingress.verdict.conversations import Part, no_changes
from tests.support.recorded_front import sessions_on
from tests.support.replayed_api import refusal

OLD, NEW = sessions_on("m", 60), sessions_on("next", 60)
GUARD = {"route": {"canary": "next", "max_error_rate": 0.1, "min_conversations": 10}}


async def arm(front, name="next"):
    return (await front.compare())["arms"][name]


async def score_of(front, name="next"):
    score = (await arm(front, name))["score"]
    return score and (score["mean"], score["conversations"])


async def test_scores_lead_to_a_winner(front, capsys):
    await asyncio.gather(*map(front.ask, OLD[:15] + NEW[:15]))
    assert (await front.compare())["winner"] is None
    scored = [front.score(0.3, session_id=name) for name in OLD[:15]]
    scored += [front.score(0.8, session_id=name) for name in NEW[:15]]
    assert {sent.status_code for sent in await asyncio.gather(*scored)} == {200}
    report = await front.compare()
    assert report["winner"] == "next"
    old, new, dark = (one["score"] for one in report["arms"].values())
    assert old["low"] < old["mean"] == 0.3 < old["high"]
    assert (new["mean"], new["conversations"], dark) == (0.8, 15, None)
    print_comparison(report)
    assert "Winner: next" in capsys.readouterr().out


async def test_a_conversation_counts_once_whatever_its_turns_and_ingresses(front):
    async def turn(number):
        await asyncio.sleep(number * 0.002)
        await front.ask(NEW[0], temperature=-(number % 2))

    await asyncio.gather(*map(turn, range(60)), front.ask(NEW[1]), front.ask(NEW[1], "b"))
    found = await arm(front)
    assert [found[name] for name in ("conversations", "requests", "refusals")] == [3, 62, 30]
    assert found["refusal_rate"]["mean"] == pytest.approx(0.5 / 3, abs=1e-6)
    assert found["first_token_s"]["conversations"] == 3
    assert found["completion_tokens"] == 32 * 4


async def test_two_ingresses_that_change_one_conversation_at_once_lose_nothing(front):
    for _ in range(5):
        await asyncio.gather(front.ask(NEW[0]), front.ask(NEW[0]))
        for ingress in front.front.ingresses:
            ingress.pipeline.accounts._flush()
        await front.settled()
    found = await arm(front)
    assert (found["conversations"], found["requests"]) == (1, 10)
    assert found["conversation_tokens"]["p50"]["value"] == pytest.approx(40, rel=0.022)


async def test_a_second_score_replaces_the_first_and_a_sessions_outranks_its_requests(front):
    await front.ask(NEW[0], named="first")
    second = (await front.ask(NEW[0])).json()["id"]
    for score, named, mean in [
        (0, {"request_id": "first"}, 0),
        (0.5, {"request_id": second}, 0.25),
        (0.94, {"request_id": "first"}, 0.72),
        (0.1, {"session_id": NEW[0]}, 0.1),
        (1, {"request_id": second}, 0.1),
    ]:
        assert (await front.score(score, **named)).status_code == 200
        assert await score_of(front) == (mean, 1)


@pytest.mark.parametrize(
    ("sent", "status", "param"),
    [
        *(
            ({"score": bad, "request_id": "r"}, 400, "score")
            for bad in (-0.1, 5, "good", "nan", True, None, [1])
        ),
        ({"score": 1}, 400, "request_id"),
        ({"score": 1, "request_id": "r", "session_id": "s"}, 400, "request_id"),
        ({"score": 1, "session_id": "s" * 2000}, 400, "session_id"),
        ({"score": 1, "session_id": "s", "tenant": "b"}, 404, "session_id"),
        ({"score": 1, "request_id": "r", "tenant": "ops"}, 404, "request_id"),
    ],
    ids=lambda value: str(value)[:60],
)
async def test_bad_feedback_is_refused_by_its_field(front, sent, status, param):
    await front.ask("s", named="r")
    assert refusal(await front.score(**sent), status) == param
    assert [await score_of(front, name) for name in ("m", "next")] == [None, None]


async def test_pinned_and_fallen_back_requests_stand_apart(front):
    await front.ask("pinned", pin="next")
    await front.score(1, session_id="pinned")
    front.take_down("next")
    assert (await front.ask(NEW[0], named="r")).json()["model"] == "m"
    await front.score(0, request_id="r")
    old, new = await arm(front, "m"), await arm(front)
    assert [(one["conversations"], one["score"]) for one in (old, new)] == [(0, None)] * 2
    assert (new["pinned"]["score"]["mean"], old["fallback"]["score"]["mean"]) == (1, 0)
    assert (new["fell_back"]["requests"], old["fallback"]["requests"]) == (1, 1)


async def test_a_new_revision_starts_afresh_and_a_new_weight_does_not(front):
    await asyncio.gather(front.ask(NEW[0], named="before"), front.ask(OLD[0]))
    models = front.front.settings.model_dump()["models"]
    models["m"]["max_queued"] = 1
    models["next"]["engine"] = {"seed": 1}
    await front.apply(models=models, routes={"route": {"m": 1, "next": 2}})
    assert (await front.score(1, request_id="before")).status_code == 200
    old, new = await arm(front, "m"), await arm(front)
    assert (old["conversations"], new["conversations"], new["score"]) == (1, 0, None)


async def test_only_an_admin_or_a_key_without_a_tenant_compares(front):
    for tenant, status in {"a": 403, "plain": 200, "nobody": 401}.items():
        assert (await front.get("/compare/route", tenant)).status_code == status
    assert refusal(await front.get("/compare/m"), 404) == "route"


def report_on(name, first_tokens):
    tallies, wanted = no_changes(), places(name, {name: "r"})
    for seconds in first_tokens:
        part = Part()
        part.add(Record(choices=1, tokens=Tokens(8, 6, 11), seconds=Seconds(0, seconds, 0.5)))
        part.count(1, tallies[wanted[0]])
    return comparison(name, {name: 1}, {place: tallies[place] for place in wanted})


def test_percentiles_and_their_bounds():
    found = report_on("m", [n / 1000 for n in range(1, 301)])["arms"]["m"]
    for name, seconds in {"p50": 0.15, "p90": 0.27}.items():
        one = found["first_token_s"][name]
        assert one["value"] == pytest.approx(seconds, rel=0.022)
        assert 0.75 * seconds < one["low"] < seconds < one["high"] < 1.25 * seconds
    assert found["first_token_s"]["p99"]["high"] is None
    assert found["tokens_per_s"]["p10"]["value"] == pytest.approx(20, rel=0.022)
    assert found["cached_share"]["mean"] == 0.75


def test_the_page_needs_nothing_else_and_names_stay_text(capsys):
    name = '"><script>alert(1)</script><img src=x>[red]:smile:'
    report, tags, texts = report_on(name, [0.1, 0.2]) | {"winner": name, "guard": None}, [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(comparison_page(report))
    assert {"svg", "circle", "table"} <= set(tags)
    assert not {"script", "img", "link", "src", "href"} & set(tags)
    assert name in texts
    print_comparison(report)
    assert f"Winner: {name}" in capsys.readouterr().out


async def arms_of(front, sessions, tenant="a", **fields):
    responses = [await front.ask(name, tenant, **fields) for name in sessions]
    return {response.headers.get("x-guiderail-arm", response.status_code) for response in responses}


async def guard_of(front):
    await front.settled()
    await asyncio.sleep(0.1)
    return (await front.get("/status")).json()["guards"]["route"]


async def test_a_guard_holds_on_every_ingress_until_the_next_apply(front, redis):
    await front.apply(guards=GUARD)
    front.engines.fails = lambda model, request: model == "next"
    assert await arms_of(front, NEW[:4]) == await arms_of(front, NEW[:5], "b") == {500}
    assert not (await guard_of(front))["tripped"]
    await front.ask(NEW[5])
    assert (await guard_of(front))["reason"] == "its error rate is 100.0%, over 10%"
    front.engines.fails = lambda model, request: False
    assert await arms_of(front, NEW[:4]) == {"m"}
    assert await arms_of(front, NEW[:2], pin="next") == {"next"}
    assert [one["weight"] for one in (await front.get("/status")).json()["arms"]] == [1, 0, 0]

    redis.client.flushall()
    assert (await guard_of(front))["tripped"]
    for old in list(front.front.ingresses):
        await front.front.stop(old)
    await front.front.start(2)
    assert await arms_of(front, NEW[:4]) == {"m"}

    await front.apply()
    assert await arms_of(front, NEW[:4]) == {"next"}
    afresh = await guard_of(front)
    assert (afresh["tripped"], afresh["conversations"]) == (False, 4)


async def test_one_tenants_bad_requests_do_not_trip_a_guard(front):
    await front.apply(guards=GUARD)
    front.engines.fails = lambda model, request: request.sampling.max_tokens == 3
    assert await arms_of(front, NEW[:20], temperature=-1) == {400}
    assert await arms_of(front, NEW[:20], max_tokens=3) == {500}
    assert "one tenant" in (await guard_of(front))["reason"]
    assert await arms_of(front, NEW[:2], "b") == {"next"}
    assert await arms_of(front, OLD[:20]) == {"m"}
    assert not (await guard_of(front))["tripped"]


async def test_a_cluster_with_one_tenant_is_guarded(front, tmp_path):
    (tmp_path / "keys").write_text("sk-a\nsk-ops")
    await front.apply(guards=GUARD, tenants={})
    front.engines.fails = lambda model, request: model == "next"
    assert await arms_of(front, NEW[:10]) == {500}
    assert (await guard_of(front))["tripped"]
