"""Settings that work elsewhere, and that Kubernetes would refuse or misread."""

import re
from collections.abc import Iterator

from guiderail.cluster.config.cluster_config import Config
from guiderail.cluster.errors import Finding, Key
from guiderail.cluster.loopback import LOOPBACK
from guiderail.cluster.manifests.kubernetes.pods import kv_directories

_PODS_OWN_FOLDERS = {"", "bin", "dev", "etc", "lib", "proc", "sys", "usr"}
_RAY_PORTS = {6379: "state", 8080: "metrics", 8265: "dashboard", 10001: "clients", 52365: "agent"}
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"


def kubernetes_faults(config: Config) -> Iterator[Finding]:
    if config.http.host == LOOPBACK:
        yield Finding(("http", "host"), "nothing reaches a pod's loopback; leave it out")
    if use := _RAY_PORTS.get(config.http.port or 0):
        yield Finding(("http", "port"), f"on Kubernetes, Ray has this port for its {use}")
    for name, model in config.models.items():
        for resource in model.rdma:
            if not re.fullmatch(rf"(?!nvidia\.com/gpu$)[a-z0-9.-]+/{_LABEL}", resource):
                message = "on Kubernetes, this names a device plugin's resource, such as rdma/ib"
                yield Finding(("models", name, "rdma", resource), message)
        if any(f"{path}/".split("/")[1] in _PODS_OWN_FOLDERS for path in kv_directories([model])):
            message = "on Kubernetes, a volume is mounted here: give a new folder, such as /kv"
            yield Finding(("models", name, "kv_tiers", "directory"), message)
        yield from _label_faults(("models", name), model.node_labels)
        if model.prefill:
            yield from _label_faults(("models", name, "prefill"), model.prefill.node_labels or {})


def _label_faults(parent: Key, labels: dict[str, str]) -> Iterator[Finding]:
    for label, value in labels.items():
        if not re.fullmatch(rf"([a-z0-9.-]{{1,253}}/)?{_LABEL}=({_LABEL})?", f"{label}={value}"):
            rule = "up to 63 letters, digits and . _ - with a letter or digit at each end"
            message = f"on Kubernetes, a label's name and its value are each {rule}"
            yield Finding((*parent, "node_labels", label), message)
