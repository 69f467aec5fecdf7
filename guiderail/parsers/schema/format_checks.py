"""Every `format` of JSON Schema 2020-12, checked by jsonschema-rs. Any other passes."""

from functools import partial

import jsonschema_rs
from jsonschema import FormatChecker

_NAMES = (
    *("date", "time", "date-time", "duration", "uuid", "regex"),
    *("email", "idn-email", "hostname", "idn-hostname", "ipv4", "ipv6"),
    *("uri", "uri-reference", "iri", "iri-reference", "uri-template"),
    *("json-pointer", "relative-json-pointer"),
)


def _fits(validator: jsonschema_rs.Validator, value: object) -> bool:
    return not isinstance(value, str) or validator.is_valid(value)


def _checker() -> FormatChecker:
    checker = FormatChecker(())
    for name in _NAMES:
        validator = jsonschema_rs.Draft202012Validator({"format": name}, validate_formats=True)
        # It raises for half a surrogate pair, which no format allows.
        checker.checks(name, raises=ValueError)(partial(_fits, validator))
    return checker


FORMAT_CHECKER = _checker()
