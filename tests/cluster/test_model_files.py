"""A model is its files at the time of `apply`. The hub here is a small server on loopback."""

import asyncio
import hashlib
import json
import shutil
import threading
import weakref
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from ray.experimental import internal_kv

from guiderail.cluster.client.preflight import review
from guiderail.cluster.client.weights import fetch_weights
from guiderail.cluster.config.cluster_config import Config
from guiderail.cluster.errors import SettingError
from guiderail.cluster.manifests.serve_config import Site
from guiderail.deployments.catalog import Catalog, pin_of, read_family
from guiderail.deployments.engine.config.applied_files import file_arguments
from guiderail.deployments.settings import ModelSettings
from guiderail.errors import RequestError
from guiderail.parsers.checkpoint import files
from guiderail.parsers.checkpoint.files import CheckpointError, model_folder
from tests.support.checkpoints import tiny_glm

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = tmp_path / "model"
    shutil.copytree(tiny_glm(), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "model.safetensors").write_bytes(b"weights that nothing here loads" * 10)
    return folder


def pinned(source, **settings):
    model = ModelSettings(source=str(source), **settings)
    return model.model_copy(update={"pin": pin_of(model)})


def stop_ids(model):
    return read_family(model).vocabulary.table.stop_ids


def edit_stop_ids(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": 7}')


def retrain(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[::-1])


def test_a_pin_follows_content_and_not_place_or_time(folder):
    first = pinned(folder).pin
    assert (
        first
        == pinned(shutil.copytree(folder, folder.with_name("copy"), copy_function=shutil.copy)).pin
    )
    edit_stop_ids(folder)
    second = pinned(folder).pin
    retrain(folder)
    third = pinned(folder).pin
    assert first.small_files != second.small_files == third.small_files
    assert first.weights == second.weights != third.weights


def test_a_later_load_gets_the_files_that_were_pinned(folder):
    model = pinned(folder)
    before = stop_ids(model)
    edit_stop_ids(folder)
    assert stop_ids(model) == before != stop_ids(pinned(folder)) == (7,)
    defaults = model_folder(file_arguments(model, "cpu")["generation_config"])
    assert "7}" not in (defaults / "generation_config.json").read_text()


def test_other_files_are_never_taken_for_the_pinned_ones(folder):
    model = pinned(folder)
    edit_stop_ids(folder)
    with pytest.raises(CheckpointError, match="not what was applied"):
        read_family(model)


def test_an_engine_does_not_load_another_model_under_the_old_tokenizer(folder):
    model = pinned(folder)
    retrain(folder)
    file_arguments(model, "cpu")
    edit_stop_ids(folder)
    with pytest.raises(CheckpointError, match="holds another model now"):
        file_arguments(model, "cpu")


def test_rays_private_names_exist():
    for name in ("initialized", "get", "put"):
        assert callable(getattr(internal_kv, f"_internal_kv_{name}"))


async def test_a_model_whose_files_are_gone_fails_alone_and_until_they_are_back(folder):
    catalog, away = Catalog(), folder.with_name("away")
    await catalog.update(
        {"m": ModelSettings(source=str(folder)), "n": ModelSettings(source=str(away))}
    )
    assert await catalog.family("m")
    for name, words in (("n", "cannot be read"), ("unheard", "not loaded yet")):
        with pytest.raises(RequestError, match=words):
            await catalog.family(name)
    folder.rename(away)
    assert await catalog.family("n")


async def test_a_removed_models_tokenizer_is_freed(folder):
    catalog = Catalog()
    await catalog.update({"m": pinned(folder)})
    vocabulary = weakref.ref((await catalog.family("m")).vocabulary)
    await catalog.update({})
    for _ in range(100):  # The loader's thread lets go of its result a moment later.
        await asyncio.sleep(0.05 if vocabulary() else 0)
    assert vocabulary() is None


class Hub(BaseHTTPRequestHandler):
    """One repository, whose `main` has other stop ids than its tag `v1`."""

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.asked.append(path)
        commit = OLD if "v1" in path or OLD in path else NEW
        if hub.fault == "silent":
            hub.closing.wait(60)
        elif hub.fault == "private":
            self.reply(b"", 401, **{"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            listed = hub.commits[commit].items()
            tree = [{"type": "file", "path": n, "size": len(b), "oid": oid(b)} for n, b in listed]
            self.reply(json.dumps(tree).encode())
        elif path.startswith("/api/"):
            self.reply(json.dumps({"id": "org/model", "sha": commit}).encode())
        elif hub.fault == "gated":
            self.reply(b"", 403, **{"X-Error-Code": "GatedRepo"})
        else:
            content = hub.commits[commit][path.rpartition("/")[2]]
            self.reply(content, ETag=oid(content), **{"X-Repo-Commit": commit})

    do_HEAD = do_GET

    def reply(self, content, status=200, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            is_cut = self.server.fault == "cut" and "safetensors" in self.path
            self.wfile.write(content[:100] if is_cut else content)

    def log_message(self, *_):
        pass


def oid(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.fault, server.closing = [], None, threading.Event()
        old = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
        server.commits = {OLD: old, NEW: old | {"generation_config.json": b'{"eos_token_id": 7}'}}
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def as_applied(**settings):
    config = Config(models={"m": ModelSettings(source="org/model", **settings)})
    result = review(config, Site("cpu", "127.0.0.1", 8000, None))
    assert result.findings == []
    fetch_weights(config := result.pinned(config))
    return config.models["m"]


def test_a_revision_pins_the_tokenizer_and_the_weights_alike(hub):
    old, new = as_applied(engine={"revision": "v1"}), as_applied()
    assert stop_ids(old) != stop_ids(new) == (7,)
    assert file_arguments(old, "cpu")["model"].endswith(f"snapshots/{OLD}")
    assert file_arguments(new, "cpu")["model"].endswith(f"snapshots/{NEW}")
    across_nodes = file_arguments(old.model_copy(update={"tensor_parallel": 16}), "gpu")
    assert across_nodes["revision"] == OLD and "model" not in across_nodes


def test_a_full_cache_needs_no_hub(hub):
    first = as_applied()
    hub.asked.clear()
    assert as_applied() == first
    assert "model" in file_arguments(first, "cpu")
    assert hub.asked == []


@pytest.mark.timeout(40)
@pytest.mark.parametrize(
    ("fault", "words"),
    [("gated", "is gated.*HF_TOKEN"), ("private", "private.*HF_TOKEN"), ("silent", "Timeout")],
)
def test_a_hub_that_refuses_or_hangs_gives_one_message(hub, monkeypatch, fault, words):
    monkeypatch.setattr(files, "HUB_TIMEOUT_S", 0.5 if fault == "silent" else 30)
    hub.fault = fault
    with pytest.raises(CheckpointError, match=words):
        model_folder("org/model")


def test_a_broken_download_gives_one_message(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.fault = "cut"
    with pytest.raises(SettingError, match=r"models\.m\.source: org/model .* cannot be fetched"):
        as_applied()
