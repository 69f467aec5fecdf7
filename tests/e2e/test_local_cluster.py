"""The local cluster's contracts: loopback only, a token for Ray, and the commands that find it."""

import ipaddress
import socket
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import redis


def is_loopback(ip):
    address = ipaddress.ip_address(ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_every_socket_listens_on_loopback(cluster):
    listening = []
    for process in cluster.processes():
        with suppress(psutil.NoSuchProcess):
            listening += [
                (process.name(), *connection.laddr)
                for connection in process.net_connections("inet")
                if connection.status == psutil.CONN_LISTEN or connection.type == socket.SOCK_DGRAM
            ]
    names = {name for name, _, _ in listening}
    assert {"haproxy", "redis-server", "gcs_server", "raylet"} <= names
    assert any(name.startswith("ray::ServeRep") for name in names)
    assert [entry for entry in listening if not is_loopback(entry[1])] == []


def test_the_dashboard_has_no_cause_to_ask_for_cloud_metadata(cluster):
    [dashboard, *_] = [p for p in cluster.processes() if "dashboard.py" in " ".join(p.cmdline())]
    assert (Path(dashboard.environ()["HOME"]) / "ray_bootstrap_config.yaml").is_file()
    assert dashboard.environ()["RAY_USAGE_STATS_ENABLED"] == "0"


def test_ray_asks_for_its_token(cluster):
    for url in (f"{cluster.local.dashboard_url}/api/jobs/", cluster.local.metrics_url):
        assert httpx.get(url).status_code == 401
        assert httpx.get(url, headers={"Authorization": "Bearer wrong"}).status_code == 403
        right = {"Authorization": f"Bearer {cluster.local.token}"}
        assert httpx.get(url, headers=right, timeout=60).status_code == 200


def test_the_routes_that_serve_answers_without_a_key_name_no_model(cluster):
    assert httpx.get(f"{cluster.url}/-/healthz").text == "success"
    assert httpx.get(f"{cluster.url}/-/routes").json() == {"/": "guiderail"}


def test_the_private_redis_asks_for_its_password(cluster):
    assert redis.from_url(cluster.redis_url).ping()
    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", httpx.URL(cluster.redis_url).port, retry=None).ping()


def test_no_secret_is_in_the_serve_config_a_log_or_a_command_line(cluster):
    command_lines = []
    for process in cluster.processes():
        with suppress(psutil.NoSuchProcess):
            command_lines += process.cmdline()
    visible = f"{cluster.serve_details()} {cluster.logs()} {command_lines}"
    secrets = {
        "API key": cluster.api_key,
        "Ray token": cluster.local.token,
        "Redis password": httpx.URL(cluster.redis_url).password,
    }
    assert [name for name, secret in secrets.items() if secret in visible] == []


def test_status_shows_models_replicas_load_and_cache(cluster):
    status = cluster.status()
    assert status["warning"] is None
    assert set(status["models"]) == set(cluster.config["models"])
    assert set(status["front"]) == {"Ingress", "Preprocessor", "GrammarService"}
    assert "full_assistant_ebnf" in status["cache"]
    pids = {process.pid for process in cluster.processes()}
    name, model = next(item for item in status["models"].items() if item[1]["min"])
    assert {r["pid"] for r in model["replicas"] if r["state"] == "RUNNING"} <= pids
    assert model["load"][0]["max_model_len"] > 0

    lines = cluster.cli("status").stdout.splitlines()
    assert any(line.startswith(f"{name} ") and " running" in line for line in lines)


def test_a_cluster_given_by_address_checks_the_config_itself(cluster):
    remote = ("--address", cluster.local.dashboard_url, "--token", cluster.local.token)
    config = cluster.config
    assert "Nothing to change." in cluster.apply(config, *remote).stdout

    config["models"]["lost"] = {"source": "/no/such/folder"}
    result = cluster.apply(config, *remote, check=False)
    assert result.returncode == 1
    assert "models.lost.source" in result.stderr
    assert "(on the cluster)" in result.stderr
    assert "model-lost" not in cluster.serve_details()["applications"]


def test_a_wrong_token_is_one_clear_message(cluster):
    remote = ("--address", cluster.local.dashboard_url, "--token", "wrong")
    [message] = cluster.cli("status", *remote, check=False).stderr.splitlines()
    assert "refused the token" in message


def test_the_port_cannot_change_in_place(cluster):
    result = cluster.apply(cluster.config | {"http": {"port": 1}}, check=False)
    assert result.returncode == 1
    assert "http.port: the cluster has" in result.stderr
