"""Why a model's settings cannot make an engine."""

import difflib
from collections.abc import Iterable


class EngineConfigError(ValueError):
    def __init__(self, key: tuple[str, ...], message: str) -> None:
        super().__init__(key, message)
        self.key = key
        """The path of the setting at fault, under its model."""
        self.message = message

    def __str__(self) -> str:
        return f"{'.'.join(self.key)}: {self.message}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    nearest = difflib.get_close_matches(name.lower().replace("-", "_"), list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""
