"""The families that Guiderail knows, and how a checkpoint finds its own."""

from guiderail.parsers.chatml.family import ChatML
from guiderail.parsers.checkpoint.files import Checkpoint, CheckpointError
from guiderail.parsers.family import Family
from guiderail.parsers.glm47.family import Glm47
from guiderail.parsers.kimi_k3.family import KimiK3

# Detection takes the first whose markers are all there, so the least particular comes last.
FAMILIES: dict[str, type[Family]] = {family.name: family for family in (Glm47, KimiK3, ChatML)}


def load_family(source: str, name: str | None = None, revision: str | None = None) -> Family:
    """`source` is a hub name or a folder. Raises CheckpointError."""
    known = ", ".join(FAMILIES)
    if name is not None and name not in FAMILIES:
        raise CheckpointError(f"There is no family {name!r}; the families are {known}")
    checkpoint = Checkpoint(source, revision)
    controls = checkpoint.vocabulary.controls
    for family in FAMILIES.values() if name is None else [FAMILIES[name]]:
        missing = [marker for marker in family.markers if marker not in controls]
        if not missing:
            # Built now, or the first request's parser would wait for it.
            _ = checkpoint.vocabulary.texts
            return family(checkpoint)
    if name is None:
        raise CheckpointError(f"The tokenizer of {source} has the markers of no family ({known})")
    raise CheckpointError(f"{source} is no {name} model: its tokenizer lacks {', '.join(missing)}")
