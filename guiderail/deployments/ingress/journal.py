"""What one ingress must tell another for it to go on with a turn."""

from dataclasses import dataclass, field
from typing import NamedTuple

from guiderail.deployments.messages import Admitted, Delta


class Arm(NamedTuple):
    route: str
    model: str
    table_digest: str
    """Of the files under which the turn's token ids have their meaning."""


@dataclass
class Journal:
    """A run that has one is accepted once its prompt is prepared, and then waits for a place."""

    arm: Arm | None = None
    """Set when the run is accepted. A run that is opened with one stays on it."""
    replies: list[Admitted | Delta] = field(default_factory=list)
    """A run reads those that it is opened with as if an engine had sent them, and adds the rest."""
    taken_over: bool = False
    first_token_at: float | None = None
    """At an earlier ingress, by this one's clock."""
    ends_here: bool = True
    """Of all the runs of one turn, only the one that ends it is counted."""
