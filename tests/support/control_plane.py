"""Kubernetes' own servers on loopback. With no kubelet and no operator, no pod ever runs."""

import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from guiderail.cluster.local.ports import free_ports
from guiderail.cluster.loopback import LOOPBACK
from tests.support.overlays import tool
from tests.support.traffic import wait_until

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl")


class Refused(Exception):
    pass


class Kubectl:
    def __init__(self, folder, namespace="default"):
        self.folder, self.namespace = folder, namespace

    def __call__(self, *args, documents=()):
        result = subprocess.run(
            [tool("kubectl"), "--namespace", self.namespace, "--warnings-as-errors", *args],
            env={"HOME": str(self.folder), "KUBECONFIG": str(self.folder / "kubeconfig")},
            input="\n".join(map(json.dumps, documents)),
            capture_output=True,
            text=True,
        )
        if result.returncode:
            raise Refused(result.stderr)
        return result.stdout

    def send(self, verb, *items):
        """Into this namespace, whichever they name."""
        here = {"namespace": self.namespace}
        items = [item | {"metadata": item["metadata"] | here} for item in items]
        self(verb, "--validate=strict", "-f", "-", documents=items)

    def get(self, kind):
        items = json.loads(self("get", kind, "-o", "json"))["items"]
        return {item["metadata"]["name"]: item for item in items}

    def in_new_namespace(self, pod_security):
        name = f"test-{secrets.token_hex(4)}"
        labels = {"pod-security.kubernetes.io/enforce": pod_security}
        metadata = {"name": name, "labels": labels}
        self.send("create", {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        return Kubectl(self.folder, name)


@contextmanager
def control_plane(folder):
    if missing := [name for name in PROGRAMS if not tool(name)]:
        pytest.skip(f"needs {', '.join(missing)}; `scripts/install-tool kubernetes` has them")
    ports, token = free_ports(), secrets.token_hex()
    store, peers = (f"http://{LOOPBACK}:{next(ports)}" for _ in range(2))
    port, kubectl = next(ports), Kubectl(folder)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    (folder / "kubeconfig").write_text(json.dumps(_kubeconfig(folder, port, token)))
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True)

    with ExitStack() as stack:

        def start(name, **options):
            flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            server = subprocess.Popen(
                [tool(name), *flags], cwd=folder, env={}, stdout=log, stderr=log
            )
            stack.enter_context(server)
            stack.callback(server.kill)
            return server

        start("etcd", listen_client_urls=store, advertise_client_urls=store, listen_peer_urls=peers)
        api = start(
            "kube-apiserver",
            etcd_servers=store,
            bind_address=LOOPBACK,
            advertise_address=LOOPBACK,
            endpoint_reconciler_type="none",  # the others refuse a loopback address
            secure_port=port,
            cert_dir=folder,
            token_auth_file="tokens",
            authorization_mode="RBAC",
            service_account_issuer="tests",
            service_account_key_file="key",
            service_account_signing_key_file="key",
            # These wait for controllers that do not run here.
            disable_admission_plugins="ServiceAccount,TaintNodesByCondition",
        )

        def is_ready():
            assert api.poll() is None, (folder / "kube-apiserver.log").read_text()
            try:
                return kubectl("get", "--raw", "/readyz")
            except Refused:
                return False

        wait_until(is_ready, 120)
        client = {"kubeconfig": "kubeconfig", "secure_port": 0, "leader_elect": "false"}
        start("kube-controller-manager", controllers="disruption,endpointslice", **client)
        start("kube-scheduler", **client)
        yield kubectl


def _kubeconfig(folder, port, token):
    certificate = str(folder / "apiserver.crt")
    cluster = {"server": f"https://{LOOPBACK}:{port}", "certificate-authority": certificate}
    return {
        "clusters": [{"name": "here", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "here", "context": {"cluster": "here", "user": "admin"}}],
        "current-context": "here",
    }
