"""What callers ask of the records: one of them, a route's comparison, or that a score be kept."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from guiderail.deployments.ingress.contract import Caller, Feedback
from guiderail.deployments.ingress.record import Record, conversation_id
from guiderail.deployments.ingress.records.guards import Guards
from guiderail.deployments.ingress.records.ledger import BATCH_S, NO_KEY, Ledger
from guiderail.deployments.ingress.records.meters import Meters
from guiderail.deployments.ingress.verdict.comparison import comparison, places
from guiderail.deployments.ingress.verdict.conversations import Conversation, Place
from guiderail.deployments.settings import NO_TENANT, FrontSettings
from guiderail.errors import RequestError
from guiderail.parsers.dialects.fields import invalid, quoted

T = TypeVar("T")

# A request that has just ended may still be in a batch, here or at another ingress.
_PAUSES_S = tuple(share * BATCH_S for share in (0.02, 0.2, 0.4, 0.6, 1, 2))


@dataclass
class Inquiries:
    _ledger: Ledger
    _guards: Guards
    _meters: Meters
    _flush: Callable[[], None]
    """Files the records that this ingress has gathered."""
    settings: FrontSettings = field(init=False)

    async def explain(self, given_id: str, caller: Caller, tenant: str | None) -> dict[str, Any]:
        async def find() -> list[Record]:
            owners = await self._ledger.owners() if caller.admin else [_owner(caller)]
            found = await self._ledger.records(owners, given_id)
            return [one for one in found if tenant in (None, one.tenant or NO_TENANT)]

        found = await self._soon(find)
        if not found:
            raise _not_found("request", given_id, None)
        *others, latest = sorted(found, key=lambda record: record.started)
        shown: dict[str, Any] = msgspec.to_builtins(latest)
        if others:
            shown["same_id_from"] = sorted({one.tenant or NO_TENANT for one in others})
        return shown

    async def score(self, feedback: Feedback, caller: Caller) -> None:
        if feedback.request_id and not feedback.session_id:
            scored = await self._score_request(_owner(caller), feedback.request_id, feedback.score)
        elif feedback.session_id and not feedback.request_id:
            scored = await self._score_all(_owner(caller), feedback.session_id, feedback.score)
        else:
            raise invalid("request_id", "or session_id is required, and not both")
        for place in scored:
            if place.placing == "weighted":
                self._meters.add(place.route, place.arm, scores=1, score_points=feedback.score)

    async def compare(self, route: str, caller: Caller) -> dict[str, Any]:
        settings = self.settings
        if caller.tenant and not caller.admin:
            message = "A comparison holds other tenants' usage, so it needs an admin's key."
            raise RequestError(message, code="admin_only", status=403)
        if route not in settings.routes:
            routes = ", ".join(settings.routes) or "none"
            message = f"No route is named {quoted(route)}. Routes: {routes}"
            raise RequestError(message, param="route", code="route_not_found", status=404)
        await asyncio.sleep(1.2 * BATCH_S)
        weights = self._guards.weights(route, settings.routes[route])
        wanted = places(route, {arm: settings.models[arm].fingerprint() for arm in weights})
        tallies = await self._ledger.tallies([place.tally for place in wanted])
        by_place = dict(zip(wanted, tallies, strict=True))
        report = await asyncio.to_thread(comparison, route, weights, by_place)
        return report | {"guard": (await self._guards.report()).get(route)}

    async def _score_request(self, owner: str, given_id: str, score: float) -> list[Place]:
        async def find() -> list[Record]:
            return [one for one in await self._ledger.records([owner], given_id) if one.arm]

        def edit(conversation: Conversation) -> None:
            if part := conversation.parts.get(place.tally):
                part.score_request(record.response_id or record.request_id, score)

        record = next(iter(await self._soon(find)), Record())
        place, name = Place.of(record), record.conversation or ""
        conversation = await self._ledger.conversation(owner, name)
        if conversation is None or place.tally not in conversation.parts:
            raise _not_found("request", given_id, "request_id")
        await self._ledger.edit(owner, name, edit)
        return [place]

    async def _score_all(self, owner: str, session: str, score: float) -> list[Place]:
        def edit(conversation: Conversation) -> None:
            for place in conversation.to_score():
                conversation.parts[place.tally].score = score

        name = conversation_id(owner, session)
        conversation = await self._soon(lambda: self._ledger.conversation(owner, name))
        if conversation is None:
            raise _not_found("conversation", session, "session_id")
        await self._ledger.edit(owner, name, edit)
        return conversation.to_score()

    async def _soon(self, find: Callable[[], Awaitable[T]]) -> T:
        for pause_s in _PAUSES_S:
            if found := await find():
                return found
            self._flush()
            await asyncio.sleep(pause_s)
        return await find()


def _owner(caller: Caller) -> str:
    return caller.entry.owner or NO_KEY


def _not_found(what: str, given_id: str, param: str | None) -> RequestError:
    message = f"No {what} {quoted(given_id)} is on record for this API key."
    message += " It may not have ended yet, or its record may have expired."
    return RequestError(message, param=param, code=f"{what}_not_found", status=404)
