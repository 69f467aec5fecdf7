"""One RayService after another.

KubeRay changes a running cluster only if its pods are described as before, apart from worker groups
added at the end. For anything else it builds a second cluster.
"""

from guiderail.cluster.manifests.serve_config import Json

_GROUPS = "workerGroupSpecs"


def parts_of(service: Json) -> tuple[Json, dict[str, Json]]:
    """What describes the cluster apart from its worker groups, and those by name."""
    cluster = dict(service["spec"]["rayClusterConfig"])
    groups = {group["groupName"]: group for group in cluster.pop(_GROUPS)}
    return cluster, groups


def changed_parts(previous: Json, service: Json) -> list[str]:
    """Those that cost a second cluster, whatever the order of the groups."""
    (old, old_groups), (new, new_groups) = parts_of(previous), parts_of(service)
    return [
        *(key for key in old | new if old.get(key) != new.get(key)),
        *(
            f"worker group {name}"
            for name, group in old_groups.items()
            if new_groups.get(name, group) != group
        ),
    ]


def keep_groups(previous: Json, service: Json) -> None:
    """New groups go to the end. That of a retired pool stays, and has no pods once it is idle."""
    groups = parts_of(previous)[1] | parts_of(service)[1]
    service["spec"]["rayClusterConfig"][_GROUPS] = list(groups.values())
