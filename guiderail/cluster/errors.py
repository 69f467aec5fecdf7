"""Failures that a command reports as one message, with no traceback."""

from typing import NamedTuple

Key = tuple[str, ...]


class Finding(NamedTuple):
    key: Key
    message: str
    is_error: bool = True
    """Else a warning: the setting may well work."""


class ClusterError(Exception):
    pass


class ConfigError(ClusterError):
    """A fault in a config file. The message starts with the file, the line and the key."""


class SettingError(ClusterError):
    """A fault in one setting, found by code that does not know which file it came from."""

    def __init__(self, key: Key, message: str) -> None:
        super().__init__(f"{'.'.join(key)}: {message}")
        self.key = key
        self.message = message
