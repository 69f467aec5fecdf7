"""A step's masks on their way to the workers. Each distinct one travels once."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from guiderail.deployments.engine.core.draft_rows import DraftRow
from guiderail.deployments.engine.core.request_masks import Mask


@dataclass(frozen=True)
class StepMasks:
    distinct: Any
    index: Any
    """For each row of vLLM's bitmask, its row in `distinct`."""
    draft_rows: dict[str, list[DraftRow]] = field(default_factory=dict)
    """By request. vLLM's own message has no room for them."""

    @classmethod
    def of(cls, rows: Iterable[Mask]) -> "StepMasks":
        numbers: dict[Mask, int] = {}
        index = [numbers.setdefault(mask, len(numbers)) for mask in rows]
        return cls(np.array([mask.words for mask in numbers]), np.array(index, np.int32))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.index), self.distinct.shape[1]

    def dense(self) -> Any:
        return self.distinct[self.index]
