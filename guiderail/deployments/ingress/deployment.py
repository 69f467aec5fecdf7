"""The ingress as Serve runs it."""

from typing import Any

from fastapi import FastAPI
from ray import serve

from guiderail.deployments.bulk import favour_the_loop
from guiderail.deployments.ingress.http.app import create_app
from guiderail.deployments.ingress.http.background_responses import BackgroundResponses
from guiderail.deployments.ingress.pipeline import ClusterPipeline
from guiderail.deployments.ingress.records.meters import ArmTotals
from guiderail.deployments.metrics import publish_ours
from guiderail.deployments.pressure import CALLS
from guiderail.deployments.settings import FrontSettings


@serve.ingress()
class Ingress:
    def __init__(self, preprocessor: Any, grammar_service: Any) -> None:
        favour_the_loop()
        self._pipeline = ClusterPipeline(preprocessor, grammar_service)
        self._background = BackgroundResponses(self._pipeline, self._settings)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._pipeline, self._settings, background=self._background)

    async def reconfigure(self, config: dict[str, Any]) -> None:
        await self._pipeline.configure(FrontSettings.model_validate(config))
        self._pipeline.watch_troubles()
        publish_ours()
        self._background.writers.look_out()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {CALLS: len(self._background.writers)}

    async def __del__(self) -> None:
        """Serve calls this once the replica's requests have drained, and waits for it."""
        await self._background.writers.hand_over()
        await self._pipeline.close()

    def _settings(self) -> FrontSettings:
        return self._pipeline.settings

    async def arm_totals(self) -> ArmTotals:
        return self._pipeline.accounts.totals()
