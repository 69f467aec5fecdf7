"""`guiderail render`: a config as Ray Serve or KubeRay reads it."""

import io
import sys
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import LiteralScalarString

from guiderail.cluster.client.preflight import check_models
from guiderail.cluster.config.cluster_config import Config, errors_located_in, load_config
from guiderail.cluster.errors import SettingError
from guiderail.cluster.loopback import LOOPBACK
from guiderail.cluster.manifests.ray_service import ray_service
from guiderail.cluster.manifests.serve_config import (
    SERVE_ENVIRONMENT,
    Site,
    has_password,
    serve_config,
)
from guiderail.deployments.settings import REDIS_URL_VARIABLE


def render_config(path: Path, *, as_ray_service: bool) -> str:
    config = load_config(path)
    site = Site.remote(config, "gpu")
    with errors_located_in(path):
        check_models(config, site.device)
        if has_password(config.redis_url):
            note = (
                f"redis_url has a password and is left out: set {REDIS_URL_VARIABLE} on the nodes"
            )
            print(f"note: {note}", file=sys.stderr)
        return _ray_service(config, site) if as_ray_service else _serve_config(config, site)


def _serve_config(config: Config, site: Site) -> str:
    variables = "".join(f"#   {name}={value}\n" for name, value in SERVE_ENVIRONMENT.items())
    return f"# Start Ray on every node with:\n{variables}{_to_yaml(serve_config(config, site))}"


def _ray_service(config: Config, site: Site) -> str:
    if site.host == LOOPBACK:
        raise SettingError(("http", "host"), "nothing reaches a pod's loopback; leave it out")
    serve_yaml = LiteralScalarString(_to_yaml(serve_config(config, site)))
    return _to_yaml(ray_service(config, site, serve_yaml))


def _to_yaml(document: Any) -> str:
    yaml = YAML()
    # Ray and Kubernetes read YAML 1.1, where a bare `off` or `1e3` means something else.
    yaml.version = (1, 1)
    yaml.width = 4096
    yaml.representer.ignore_aliases = lambda _: True
    text = io.StringIO()
    yaml.dump(document, text)
    return text.getvalue().removeprefix("%YAML 1.1\n---\n")
