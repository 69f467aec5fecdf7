"""What a parser makes of a model's tokens."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    index: int
    """Counts the turn's calls from 0."""
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """The next piece of a call's arguments, which join to a JSON object."""

    index: int
    text: str


@dataclass(frozen=True, slots=True)
class CallEnd:
    """The call is whole. One that was cut off has no end, and its arguments do not parse."""

    index: int
    fits: bool = True
    """False once it has been found to be a misfit."""


Event = Reasoning | Text | CallStart | CallArguments | CallEnd
