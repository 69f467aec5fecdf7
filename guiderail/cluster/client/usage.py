"""`guiderail usage`: requests and tokens by tenant and model."""

import json
import sys
from collections.abc import Iterator
from typing import Any

from rich.console import Console

from guiderail.cluster.client.status import table_of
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
        figures = table_of(["Tenant", "Model", *_COLUMNS.values()], _rows(usage["tenants"]))
        for column in figures.columns[2:]:
            column.justify = "right"
        # At a narrow terminal's own width, a figure would be cut.
        Console(highlight=False, markup=False, width=1000).print(figures)
    if usage["since_start_only"]:
        print("warning: without Redis, this has only the cluster's recent usage", file=sys.stderr)


def _rows(tenants: Json) -> Iterator[list[Any]]:
    for tenant, total in tenants.items():
        models = total["models"]
        for model, used in [*models.items(), *([("(all)", total)] if len(models) != 1 else [])]:
            yield [tenant, model, *(f"{used[figure]:,}" for figure in _COLUMNS)]
