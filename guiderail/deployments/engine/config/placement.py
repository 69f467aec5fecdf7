"""Where a replica's workers run."""

from typing import Any

from guiderail.deployments.settings import Device, EngineSettings


def workers(settings: EngineSettings) -> int:
    """Each takes a GPU. Decode context parallelism shares those of the tensor's."""
    context = int(settings.engine.get("prefill_context_parallel_size") or 1)
    return settings.tensor_parallel * settings.pipeline_parallel * context * settings.data_parallel


def spans_nodes(settings: EngineSettings, device: Device) -> bool:
    """vLLM's Ray executor refuses the CPU platform, so only GPU replicas can."""
    return device == "gpu" and workers(settings) > settings.gpus_per_node


def executor_backend(settings: EngineSettings, device: Device) -> str:
    if spans_nodes(settings, device):
        return "ray"
    return "mp" if workers(settings) > settings.data_parallel else "uni"


def logical_cpus(settings: EngineSettings, device: Device) -> int:
    """What one replica asks of Ray. The Ray executor's workers ask for GPUs alone."""
    return 1 if spans_nodes(settings, device) else workers(settings)


def placement_options(settings: EngineSettings, device: Device) -> dict[str, Any]:
    """Options for `serve.deployment`. Serve puts the replica's actor in the first bundle."""
    cpus, count = logical_cpus(settings, device), workers(settings)
    actor, bundles = {"num_cpus": cpus}, [{"CPU": cpus}]
    if spans_nodes(settings, device):
        # Each worker is an actor with a bundle of its own: vLLM refuses two GPUs in one.
        bundles = [{"CPU": cpus, "GPU": 1}, *({"GPU": 1} for _ in range(count - 1))]
    elif device == "gpu":
        # The workers are the actor's child processes, and see the GPUs that it holds.
        actor["num_gpus"] = bundles[0]["GPU"] = count
    options: dict[str, Any] = {
        "ray_actor_options": actor,
        "placement_group_bundles": bundles,
        "placement_group_strategy": "PACK" if spans_nodes(settings, device) else "STRICT_PACK",
    }
    if settings.node_labels:
        selectors = [dict(settings.node_labels) for _ in bundles]
        options["placement_group_bundle_label_selector"] = selectors
    return options


def describe_need(settings: EngineSettings, device: Device) -> str:
    """What one replica waits for, such as `4 GPUs and 4 CPUs on one node`."""
    need = _counted(logical_cpus(settings, device), "CPU")
    if device == "gpu":
        need = f"{_counted(workers(settings), 'GPU')} and {need}"
    need += " across nodes" if spans_nodes(settings, device) else " on one node"
    if settings.node_labels:
        labels = ", ".join(f"{name}={value}" for name, value in settings.node_labels.items())
        need += f" labelled {labels}"
    return need


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
