"""`guiderail render`: a config as Ray Serve or KubeRay reads it."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import LiteralScalarString

from guiderail.cluster.client.preflight import review
from guiderail.cluster.config.cluster_config import load_config, report
from guiderail.cluster.manifests.ray_service import kubernetes_faults, ray_service
from guiderail.cluster.manifests.serve_config import SERVE_ENVIRONMENT, Site, serve_config


def render_config(path: Path, *, as_ray_service: bool) -> str:
    config = load_config(path)
    site = Site.remote(config, "gpu")
    result = review(config, site, elsewhere=True)
    on_kubernetes = kubernetes_faults(config) if as_ray_service else ()
    report(path, [*result.findings, *on_kubernetes], elsewhere=True)
    serve = _to_yaml(serve_config(result.pinned(config), site))
    if as_ray_service:
        return _to_yaml(ray_service(config, site, LiteralScalarString(serve)))
    variables = "".join(f"#   {name}={value}\n" for name, value in SERVE_ENVIRONMENT.items())
    return f"# Start Ray on every node with:\n{variables}{serve}"


def _to_yaml(document: Any) -> str:
    yaml = YAML()
    # Ray and Kubernetes read YAML 1.1, where a bare `off` or `1e3` means something else.
    yaml.version = (1, 1)
    yaml.width = 4096
    yaml.representer.ignore_aliases = lambda _: True
    text = io.StringIO()
    yaml.dump(document, text)
    return text.getvalue().removeprefix("%YAML 1.1\n---\n")
