"""`guiderail explain`: a request's record, drawn as a timeline."""

from datetime import UTC, datetime

from guiderail.cluster.manifests.serve_config import Json

_WIDTH = 40


def explained(record: Json) -> str:
    started = datetime.fromtimestamp(record["started"], UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    first_token_s = record["seconds"]["first_token"]
    facts = {
        "Request": _listed(record["request_id"], record["response_id"]),
        "Outcome": _outcome(record),
        "Started": _listed(started, record["endpoint"]),
        "Tenant": record["tenant"],
        "Arm": _arm(record),
        "Replicas": _listed(*record["replicas"]),
        "Moves": _listed(*record["moves"]),
        "Resumes": record["resumes"],
        "Pauses": record["pauses"],
        "Tokens": _tokens(record["tokens"]),
        "Grammar": record["constraint"],
        "Misfits": _misfits(record),
        "Left out": _listed(*record["left_out"]),
        "Time": _listed(
            f"{_duration(record['seconds']['total'])} in all",
            first_token_s and f"first token after {_duration(first_token_s)}",
        ),
    }
    lines = [f"{name:<9} {text}" for name, text in facts.items() if text]
    if record["timeline"]:
        lines += ["", *(_bar(phase, record["seconds"]["total"]) for phase in record["timeline"])]
    if others := record.get("same_id_from"):
        lines += ["", f"This id was also sent by {_listed(*others)}; see --tenant."]
    return "\n".join(lines)


def _bar(phase: Json, total_s: float) -> str:
    """Each phase shows, however short."""
    scale = _WIDTH / max(total_s, 1e-6)
    start = min(round(phase["start_s"] * scale), _WIDTH - 1)
    end = min(round((phase["start_s"] + phase["seconds"]) * scale), _WIDTH)
    bar = (" " * start + ("#" * (end - start) or ".")).ljust(_WIDTH)
    line = f"{phase['name']:<11} {_duration(phase['seconds']):>9} |{bar}| {phase['replica'] or ''}"
    return line.rstrip()


def _outcome(record: Json) -> str:
    if record["outcome"] == "ok":
        return _listed("ok", *dict.fromkeys(record["finish_reasons"]))
    about = f" ({record['param']})" if record["param"] else ""
    return f"{record['outcome']}: {record['status']} {record['reason']}{about}"


def _arm(record: Json) -> str | None:
    if record["arm"] is None:
        return None
    how = {"pinned": "pinned", "fallback": f"as {record['own_arm']} could not serve"}
    route = record["route"] != record["arm"] and f"of {record['route']}"
    named = f"{record['arm']} {route}" if route else record["arm"]
    return _listed(named, f"revision {record['revision']}", how.get(record["placing"]))


def _tokens(tokens: Json) -> str | None:
    if not tokens["prompt"]:
        return None
    sources = _listed(*(_counted(count, source) for source, count in tokens["sources"].items()))
    written = _listed(f"{tokens['completion']:,} out", _counted(tokens["reasoning"], "reasoning"))
    return f"{tokens['prompt']:,} in{f' ({sources})' if sources else ''}; {written}"


def _misfits(record: Json) -> str:
    kinds = [kind for kind in ("calls", "answers") if record[kind]]
    return _listed(*(f"{record[f'misfit_{kind}']} of {record[kind]} {kind}" for kind in kinds))


def _counted(count: int, what: str) -> str | None:
    return f"{count:,} {what}" if count else None


def _listed(*texts: str | None) -> str:
    return ", ".join(filter(None, texts))


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"
