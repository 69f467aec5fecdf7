"""Patterns for the common values of `format`. They hold the form, and not the calendar."""

_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HEX = "[0-9a-fA-F]"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_LABEL = "[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_QUOTED = r'"([ !#-\[\]-~]|\\[ -~])*"'
_POINTER = "(/([^~]|~[01])*){0,1}"
_URI_CHARACTER = r"[\w.~:/?#\[\]@!$&'()*+,;=%-]"
_HOURS = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P((\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": rf"({_HEX}{{0,4}}:){{2,8}}({_HEX}{{0,4}}|{_OCTET}(\.{_OCTET}){{3}})",
    "hostname": _HOST,
    "email": rf"({_WORD}(\.{_WORD})*|{_QUOTED})@({_HOST}|\[[IPv0-9a-fA-F:.]+\])",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_CHARACTER}*",
    "uri-reference": f"{_URI_CHARACTER}*",
}
