"""The ledger's copies, in the key-value store of Ray's head."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray.exceptions import RayError
from ray.experimental import internal_kv

_PREFIX = b"guiderail-usage/"
# Ingresses outlive the head, and without a timeout a call waits for the next one.
_OPTIONS = {"namespace": None, "timeout": 2}


class RayCopies:
    """They last as long as the cluster. Each method may block, and may raise OSError."""

    def put(self, name: str, page: bytes) -> None:
        with _store() as store:
            store.internal_kv_put(_PREFIX + name.encode(), page, overwrite=True, **_OPTIONS)

    def read(self) -> dict[str, bytes]:
        with _store() as store:
            keys = store.internal_kv_keys(_PREFIX, **_OPTIONS)
            pages = store.internal_kv_multi_get(keys, **_OPTIONS) if keys else {}
        return {key.removeprefix(_PREFIX).decode(): page for key, page in pages.items() if page}

    def delete(self, name: str) -> None:
        with _store() as store:
            store.internal_kv_del(_PREFIX + name.encode(), False, **_OPTIONS)


@contextmanager
def _store() -> Iterator[Any]:
    if (client := internal_kv.internal_kv_get_gcs_client()) is None:
        raise OSError("this process is in no cluster")
    try:
        yield client
    except RayError as error:
        raise OSError(str(error)) from None
