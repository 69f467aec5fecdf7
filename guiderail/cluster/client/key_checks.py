"""What `check` finds in the keys file. A line is named by its number, as any word may be a key."""

from collections.abc import Iterator

from guiderail.cluster.config.cluster_config import Config
from guiderail.cluster.errors import Finding
from guiderail.deployments.ingress.http.keys import read_key_lines

_FILE = ("auth", "keys_file")


def key_findings(config: Config) -> Iterator[Finding]:
    try:
        lines = read_key_lines(config.auth)
    except OSError:
        return  # `check_keys` says why.
    first_lines = {line.key: line for line in reversed(lines) if line.tenant}
    for line in lines:
        if (first := first_lines.get(line.key, line)).tenant != line.tenant:
            message = f"lines {first.number} and {line.number} give one key to different tenants"
            yield Finding(_FILE, message)
        elif line.tenant and line.tenant not in config.tenants:
            message = (
                f"line {line.number} names a tenant that is not under `tenants`, so it has no "
                "limits. If the line is one key, its first word is now admitted too"
            )
            yield Finding(_FILE, message, is_error=False)
        elif len(line.key.split()) > 1:
            message = f"line {line.number} is not `KEY TENANT`, so it is one key with spaces"
            yield Finding(_FILE, message, is_error=False)
    if lines:
        named = {line.tenant for line in lines}
        for tenant in [name for name in config.tenants if name not in named]:
            yield Finding(("tenants", tenant), "no line of the keys file names it", is_error=False)
