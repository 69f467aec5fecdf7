import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

from tests.support.manual import ROOT

# The extras choose a build of vLLM, which pins its own torch.
NOT_LISTED = {"guiderail", "vllm", "torch", *sys.stdlib_module_names}


def normal(name):
    return re.sub(r"[_.]", "-", re.match(r"[\w.-]+", name)[0].lower())


@pytest.mark.lengthy
def test_what_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared, owners = set(map(normal, project["dependencies"])), packages_distributions()
    source = "\n".join(path.read_text() for path in ROOT.glob("guiderail/**/*.py"))
    imported = re.findall(
        r"(?m)^ *(?:import (\w+)[\w.]*(?: as \w+)?$|from (\w+)[\w.]* import )", source
    )
    names = set(map("".join, imported)) - NOT_LISTED
    assert "starlette" in names
    assert {name for name in names if declared.isdisjoint(map(normal, owners[name]))} == set()
