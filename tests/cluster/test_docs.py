import re
from pathlib import Path

from pydantic import BaseModel

from guiderail.cluster.config.cluster_config import Config, load_config
from guiderail.deployments.settings import ModelSettings, Replicas

PAGE = (Path(__file__).parents[2] / "docs/configuration.md").read_text()


def keys(settings, prefix=""):
    for name, field in settings.model_fields.items():
        if isinstance(field.default, BaseModel) and not isinstance(field.default, Replicas):
            yield from keys(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name


def test_the_page_lists_every_key_and_no_other():
    first_cells = re.findall(r"^\| (`[a-z].*?) \|", PAGE, re.MULTILINE)
    listed = set(re.findall(r"`(.*?)`", " ".join(first_cells)))
    assert listed == {*keys(Config), *keys(ModelSettings), *keys(Replicas)}


def test_its_example_loads(tmp_path):
    (tmp_path / "example.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    assert set(load_config(tmp_path / "example.yaml").routes["assistant"]) == {
        "smollm2",
        "drafting",
    }
