"""The builders that a Serve config names. They run in the cluster, and import no vLLM."""

from typing import Any

from ray import serve

from guiderail.cluster.manifests.serve_config import (
    GRAMMAR_SERVICE,
    INGRESS,
    POOL_ROOT,
    PREPROCESSOR,
)
from guiderail.deployments.settings import ENGINE_DEPLOYMENT


def front(_args: dict[str, Any]) -> Any:
    from guiderail.deployments.grammar_service.deployment import GrammarService
    from guiderail.deployments.ingress.deployment import Ingress
    from guiderail.deployments.preprocessor.deployment import Preprocessor

    grammars = serve.deployment(name=GRAMMAR_SERVICE)(GrammarService).bind()
    preprocessor = serve.deployment(name=PREPROCESSOR)(Preprocessor).bind(grammars)
    return serve.deployment(name=INGRESS)(Ingress).bind(preprocessor, grammars)


class PoolRoot:
    """Never runs. With HAProxy, Serve allows no custom router on an application's root."""

    def __init__(self, engines: Any) -> None:
        self.engines = engines


def engine_pool(args: dict[str, Any]) -> Any:
    from guiderail.deployments.engine.deployment import Engine

    engines = serve.deployment(name=ENGINE_DEPLOYMENT)(Engine).bind(**args)
    return serve.deployment(name=POOL_ROOT)(PoolRoot).bind(engines)
