"""`guiderail check`: the checks of the command that would take a config, and nothing more."""

from pathlib import Path

from guiderail.cluster.client import preflight
from guiderail.cluster.client.apply import checked_serve_config, split_applications
from guiderail.cluster.client.changeover import Changeover
from guiderail.cluster.client.dashboard import Dashboard
from guiderail.cluster.client.weights import fetch_weights
from guiderail.cluster.config.cluster_config import load_config, report
from guiderail.cluster.errors import ClusterError
from guiderail.cluster.manifests.kubernetes.faults import kubernetes_faults
from guiderail.cluster.manifests.serve_config import Site


def check_config(path: Path, dashboard: Dashboard | None) -> str:
    """Raises ConfigError, or says what `apply` would do."""
    config = load_config(path)
    try:
        device, elsewhere = preflight.installed_device(config), False
    except ClusterError:
        device, elsewhere = "gpu", True
    if dashboard and not (dashboard.local and elsewhere):
        serve = checked_serve_config(path, dashboard, download=False)
        wanted = {app["name"]: app for app in serve["applications"]}
        current, _ = split_applications(dashboard.serve_details(), wanted)
        steps = Changeover(dashboard, lambda _: None, current, wanted).describe()
        return "\n  ".join(["No faults. On `apply`:", *(steps or ["nothing changes"])])
    site = Site.local(config, config.device or device)
    found = preflight.review(config, site, elsewhere=elsewhere).findings
    if not (elsewhere or any(finding.is_error for finding in found)):
        found += preflight.caught(fetch_weights, config, download=False)
    # With no cluster, neither its API keys nor whether it is on Kubernetes is known.
    found = [one._replace(is_error=False) if one.key[0] == "http" else one for one in found]
    on_kubernetes = (one for one in kubernetes_faults(config) if one.key != ("http", "host"))
    found += [one._replace(is_error=False) for one in on_kubernetes]
    report(path, found, elsewhere=elsewhere)
    return "No faults."
