"""`guiderail render`: a config as Ray Serve or Kubernetes reads it."""

import io
import sys
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.scalarstring import LiteralScalarString

from guiderail.cluster.client.preflight import review
from guiderail.cluster.config.cluster_config import Config, load_config, report
from guiderail.cluster.errors import ClusterError
from guiderail.cluster.manifests.kubernetes import succession
from guiderail.cluster.manifests.kubernetes.budgets import disruption_budgets
from guiderail.cluster.manifests.kubernetes.faults import kubernetes_faults
from guiderail.cluster.manifests.kubernetes.ray_service import ray_service, serve_config_for_pods
from guiderail.cluster.manifests.serve_config import SERVE_ENVIRONMENT, Json, Site, serve_config


def render_config(path: Path, *, as_ray_service: bool, previous: Path | None = None) -> str:
    """`previous` holds the RayService that this one is to replace."""
    running = _read_ray_service(previous) if previous else None
    config, site = _checked(path, on_kubernetes=as_ray_service)
    if not as_ray_service:
        variables = "".join(f"#   {name}={value}\n" for name, value in SERVE_ENVIRONMENT.items())
        return f"# Start Ray on every node with:\n{variables}{_to_yaml(serve_config(config, site))}"
    serve = _to_yaml(serve_config_for_pods(config, site))
    service = ray_service(config, site, LiteralScalarString(serve))
    if running and (changed := succession.changed_parts(running, service)):
        cost = "KubeRay will build a second cluster, which needs GPUs of its own"
        print(f"warning: {cost}, for a change to: {', '.join(changed)}", file=sys.stderr)
    elif running:
        succession.keep_groups(running, service)
    return _to_yaml(service)


def render_budgets(path: Path) -> str:
    config, site = _checked(path, on_kubernetes=True)
    return _to_yaml(disruption_budgets(config, site.device))


def _checked(path: Path, *, on_kubernetes: bool) -> tuple[Config, Site]:
    config = load_config(path)
    site = Site.remote(config, "gpu")
    result = review(config, site, elsewhere=True)
    faults = kubernetes_faults(config) if on_kubernetes else ()
    report(path, [*result.findings, *faults], elsewhere=True)
    return result.pinned(config), site


def _read_ray_service(path: Path) -> Json:
    try:
        service: Json = YAML(typ="safe").load(path.expanduser().read_bytes())
        if service is None:
            raise ClusterError(f"--previous: {path} is empty; was the output sent to it?")
        succession.parts_of(service)
    except OSError as error:
        raise ClusterError(f"--previous: {path}: {error.strerror}") from None
    except (YAMLError, LookupError, TypeError, ValueError):
        raise ClusterError(f"--previous: {path} is not a RayService that `render` wrote") from None
    return service


def _to_yaml(document: Any) -> str:
    yaml = YAML()
    # Ray and Kubernetes read YAML 1.1, where a bare `off` or `1e3` means something else.
    yaml.version = (1, 1)
    yaml.width = 4096
    yaml.representer.ignore_aliases = lambda _: True
    text = io.StringIO()
    yaml.dump(document, text)
    return text.getvalue().removeprefix("%YAML 1.1\n---\n")
