"""Makes a package's entry points visible, as installing it would."""

import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "bigram_drafts"


@contextmanager
def entry_points_installed(site, groups, *paths):
    metadata = site / "plugin-0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 0\n")
    lines = []
    for group, entries in groups.items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    # A spawned process inherits this path.
    with mock.patch.object(sys, "path", [*sys.path, *map(str, (site, *paths))]):
        yield


def example_plugin_installed(site):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    return entry_points_installed(site, project["entry-points"], EXAMPLE)
