"""Takes a custom tool's text out of its `{"input": "..."}` arguments while they stream."""

import json
import re

from guiderail.parsers.dialects.client_json import mend

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_LONGEST_OPENING = 256
# A high surrogate's escape is decoded only once it is known whether its partner follows.
_DECIDED = re.compile(
    r"""(?: [^"\\]++
          | \\["\\/bfnrt]
          | \\u(?![dD][89abAB])[0-9a-fA-F]{4}
          | \\u[dD][89abAB][0-9a-fA-F]{2} (?: \\u[dD][c-fC-F][0-9a-fA-F]{2}
                                          | (?= [^\\] | \\[^u] | \\u[^dD] | \\u[dD][^c-fC-F]) )
        )*+""",
    re.VERBOSE,
)


class CustomInput:
    def __init__(self) -> None:
        self._held = ""
        self._inside = False

    def feed(self, arguments: str) -> str:
        self._held += arguments
        if not self._inside:
            opening = _OPENING.match(self._held, 0, _LONGEST_OPENING)
            if opening is None:
                return ""
            self._held, self._inside = self._held[opening.end() :], True
        decided = _DECIDED.match(self._held)
        assert decided is not None
        self._held = self._held[decided.end() :]
        return mend(json.loads(f'"{decided[0]}"', strict=False))

    def finish(self, *, complete: bool) -> str:
        """Arguments of another shape, which only a model without a grammar writes, go as text."""
        return self._held if complete and not self._inside else ""


def custom_input(arguments: str, *, complete: bool) -> str:
    reader = CustomInput()
    return reader.feed(arguments) + reader.finish(complete=complete)
