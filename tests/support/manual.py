"""The manual's pages, and the commands and files that they show."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

# These install, start a cluster, or reach another machine. Other tests hold their names and flags.
NOT_RUN = re.compile(r"\b(make|pip|uv|docker|kubectl|activate|guiderail up)\b|--address|\$\(secret")


def text(page):
    return PAGES[page].read_text()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text(page), re.DOTALL | re.MULTILINE)


def commands(page):
    """Each command of the page's shell blocks. A line that is indented continues the last."""
    return [one for block in blocks(page, "sh") for one in re.split(r"\n(?!\s)", block) if one]


def run_commands(page, folder, environment):
    """Runs them in one shell, beside the files that the page shows, and returns their output."""
    for block in blocks(page, "yaml"):
        if name := re.match(r"# (\S+)\n", block):
            (folder / name[1]).write_text(block)
    (folder / "configs").symlink_to(ROOT / "configs")
    script = "\n".join(one for one in commands(page) if not NOT_RUN.search(one))
    result = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
