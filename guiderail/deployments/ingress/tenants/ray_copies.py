"""The ledger's copies, in the key-value store of Ray's head."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray.exceptions import RayError
from ray.experimental import internal_kv

_PREFIX = b"guiderail-usage/"


class RayCopies:
    def put(self, name: str, page: bytes) -> None:
        with _store() as store:
            store._internal_kv_put(_PREFIX + name.encode(), page)

    def read(self) -> dict[str, bytes]:
        with _store() as store:
            pages = {key: store._internal_kv_get(key) for key in store._internal_kv_list(_PREFIX)}
        return {key.removeprefix(_PREFIX).decode(): page for key, page in pages.items() if page}

    def delete(self, name: str) -> None:
        with _store() as store:
            store._internal_kv_del(_PREFIX + name.encode())


@contextmanager
def _store() -> Iterator[Any]:
    if not internal_kv._internal_kv_initialized():
        raise OSError("this process is in no cluster")
    try:
        yield internal_kv
    except RayError as error:
        raise OSError(str(error)) from None
