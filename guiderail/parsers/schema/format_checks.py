"""Every `format` of JSON Schema 2020-12, checked by jsonschema-rs. Any other passes."""

import re
from functools import partial

import jsonschema_rs
from jsonschema import FormatChecker

_NAMES = (
    *("date", "time", "date-time", "duration", "uuid", "regex"),
    *("email", "idn-email", "hostname", "idn-hostname", "ipv4", "ipv6"),
    *("uri", "uri-reference", "iri", "iri-reference", "uri-template"),
    *("json-pointer", "relative-json-pointer"),
)

# IDNA reserves a label with two hyphens here, but hosts have them. Only `xn--` must be Punycode.
_RESERVED_HYPHEN = re.compile(r"(?<![^.])(?!xn)([a-z0-9][a-z0-9-])-(?=-)", re.I | re.A)


def _fits(name: str, validator: jsonschema_rs.Validator, value: object) -> bool:
    if not isinstance(value, str):
        return True
    return validator.is_valid(_RESERVED_HYPHEN.sub(r"\1a", value) if name == "hostname" else value)


def _checker() -> FormatChecker:
    checker = FormatChecker(())
    for name in _NAMES:
        validator = jsonschema_rs.Draft202012Validator({"format": name}, validate_formats=True)
        # It raises for half a surrogate pair, which no format allows.
        checker.checks(name, raises=ValueError)(partial(_fits, name, validator))
    return checker


FORMAT_CHECKER = _checker()
