"""Real coding agents, each with a home of its own and a network that holds only the cluster's port.

`scripts/install-tool agents` installs them.
"""

import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

import pytest

from tests.support.shared import SHARED

# Runs inside the new network: listens at the cluster's port, and hands that socket out.
_DOOR = """
import json, os, socket, sys
channel, port, environment, *command = sys.argv[1:]
door = socket.create_server(("127.0.0.1", int(port)))
with socket.socket(fileno=int(channel)) as out:
    socket.send_fds(out, [b"!"], [door.fileno()])
os.execve(command[0], command, json.loads(environment))
"""


def _flags(names, prefix=""):
    return {prefix + name: "1" for name in names.split()}


class Agent:
    quiet: ClassVar = {}
    """Variables that switch the agent's own traffic off."""

    def __init__(self, home, port, api_key, settings):
        """`settings` is what `guiderail connect` printed."""
        tools = Path(__file__).parents[2] / ".tools/bin"
        self.program = shutil.which(f"agent-{self.name}") or shutil.which(
            f"agent-{self.name}", path=tools
        )
        if not (self.program or shutil.which("npm")):
            pytest.skip("the agents are installed with npm")
        assert self.program, f"{self.name} is missing; `make test-tools` installs it"
        self.home, self.folder, self._port = home, home / "project", port
        self.folder.mkdir()
        self.environment = self.quiet | {
            "HOME": str(home),
            "PATH": "/usr/bin:/bin",
            "AWS_EC2_METADATA_DISABLED": "true",
            "GUIDERAIL_API_KEY": api_key,
        }
        self.set_up(settings)

    def say(self, text, *, go_on=False):
        """One message from the user. Returns once the agent has nothing more to do."""
        ours, theirs = socket.socketpair()
        door = [
            sys.executable,
            "-c",
            _DOOR,
            theirs.fileno(),
            self._port,
            json.dumps(self.environment),
        ]
        command = [*_without_network(), *map(str, door), *self.command(text, go_on)]
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        with (
            ours,
            subprocess.Popen(
                command,
                cwd=self.folder,
                pass_fds=[theirs.fileno()],
                text=True,
                start_new_session=True,
                **pipes,
            ) as agent,
        ):
            theirs.close()
            try:
                _, doors, _, _ = socket.recv_fds(ours, 1, 1)
                assert doors, agent.stdout.read()
                with socket.socket(fileno=doors[0]) as listener:
                    threading.Thread(target=self._let_in, args=[listener], daemon=True).start()
                    output = agent.communicate(timeout=400)[0]
                    listener.shutdown(socket.SHUT_RDWR)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(agent.pid, signal.SIGKILL)
        print(output)  # pytest shows it when a test fails
        return output

    def _let_in(self, listener):
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                threading.Thread(target=_relay, args=ends, daemon=True).start()


def _without_network():
    if (wrapper := SHARED / "tools/on-loopback").exists():
        return [wrapper]
    unshare = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
    ]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("agents run only in a network namespace, which cannot be made here")
    return unshare


def _relay(one, other):
    with one, other, suppress(OSError):
        while data := (ready := select.select([one, other], [], [])[0][0]).recv(1 << 16):
            (other if ready is one else one).sendall(data)


class Claude(Agent):
    name = "claude"
    asks_for_summary = "Do NOT call any tools"
    quiet = _flags("TELEMETRY ERROR_REPORTING AUTOUPDATER UPDATES GROWTHBOOK", "DISABLE_") | _flags(
        "NONESSENTIAL_TRAFFIC OFFICIAL_MARKETPLACE_AUTOINSTALL", "CLAUDE_CODE_DISABLE_"
    )

    def set_up(self, settings):
        self._exports = settings

    def command(self, text, go_on):
        arguments = [self.program, "-p", *(["-c"] if go_on else []), text]
        return ["/bin/sh", "-c", f'{self._exports}\nexec "$@"', "-", *arguments]

    def read(self, path):
        return "Read", {"file_path": str(path)}


class Codex(Agent):
    name = "codex"
    asks_for_summary = "CONTEXT CHECKPOINT COMPACTION"

    def set_up(self, settings):
        off = ["check_for_update_on_startup", "analytics.enabled", "feedback.enabled"]
        off += [f"features.{name}" for name in ("plugins", "remote_plugin", "apps")]
        lines = [f"{key} = false" for key in off]
        lines += [f'otel.{kind}exporter = "none"' for kind in ("", "trace_", "metrics_")]
        (self.home / ".codex").mkdir()
        (self.home / ".codex/config.toml").write_text("\n".join([*lines, settings]))

    def command(self, text, go_on):
        again = ["resume", "--last"] if go_on else []
        return [self.program, "exec", "--skip-git-repo-check", *again, text]

    def read(self, path):
        if path.suffix == ".png":
            return "view_image", {"path": str(path)}
        return "exec_command", {"cmd": f"cat {path.name}"}


class Opencode(Agent):
    name = "opencode"
    asks_for_summary = "context summarization agent"
    quiet = {"OPENCODE_PURE": "1", "npm_config_offline": "true"} | _flags(
        "AUTOUPDATE MODELS_FETCH DEFAULT_PLUGINS LSP_DOWNLOAD CLAUDE_CODE EXTERNAL_SKILLS",
        "OPENCODE_DISABLE_",
    )

    def set_up(self, settings):
        off = dict.fromkeys(("autoupdate", "lsp", "formatter"), False) | {"share": "disabled"}
        config = json.loads(settings) | off | {"enabled_providers": ["guiderail"]}
        (path := self.home / "opencode.json").write_text(json.dumps(config))
        self.environment["OPENCODE_CONFIG"] = str(path)

    def command(self, text, go_on):
        return [self.program, "run", "--title", "test", *(["-c"] if go_on else []), text]

    def read(self, path):
        return "read", {"filePath": str(path)}


AGENTS = {agent.name: agent for agent in (Claude, Codex, Opencode)}
