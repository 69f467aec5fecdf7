"""`guiderail usage`: requests and tokens by tenant and model."""

import json
import sys
from collections.abc import Iterator
from typing import Any

from guiderail.cluster.client.status import print_figures
from guiderail.cluster.manifests.serve_config import Json

_COLUMNS = {
    "requests": "Requests",
    "prompt_tokens": "Prompt",
    "cached_tokens": "Cached",
    "completion_tokens": "Completion",
    "reasoning_tokens": "Reasoning",
    "over_quota": "Over quota",
    "overloaded": "Overloaded",
}


def print_usage(usage: Json, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(usage, indent=2))
    else:
        print_figures(["Tenant", "Model"], _COLUMNS.values(), _rows(usage["tenants"]))
    if usage["since_start_only"]:
        print("warning: without Redis, this has only the cluster's recent usage", file=sys.stderr)


def _rows(tenants: Json) -> Iterator[list[Any]]:
    for tenant, total in tenants.items():
        models = total["models"]
        for model, used in [*models.items(), *([("(all)", total)] if len(models) != 1 else [])]:
            yield [tenant, model, *(f"{used[figure]:,}" for figure in _COLUMNS)]
