"""torch's stores, as the rendezvous needs them."""

from __future__ import annotations

from typing import Any

from torch.distributed import FileStore, HashStore, PrefixStore, TCPStore

from .rendezvous import Store
from .versioned_store import VersionedStore


def host_of(store: Any) -> str:
    """Return where the store is served; "" if it is not on the network, or does not say."""
    store = _innermost(store)
    return str(store.host) if isinstance(store, TCPStore) else ""


def is_private(store: Any) -> bool:
    """Return whether the store is known not to be on the network."""
    return isinstance(_innermost(store), FileStore | HashStore)


def with_all_calls(store: Any) -> Store:
    """Return a full Store. A program's own store class may have only the calls that Gloo needs."""
    is_torchs = isinstance(_innermost(store), TCPStore | FileStore | HashStore)
    return store if is_torchs else VersionedStore(_SetOnce(store))


def _innermost(store: Any) -> Any:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store


class _SetOnce:
    """A SetOnce that needs only a store's set, get and add."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def read(self, key: str) -> str | None:
        if not self._store.add(f"{key}/writers", 0):
            return None
        return str(self._store.get(key).decode()[1:])  # get waits for the writer's set.

    def create(self, key: str, value: str) -> bool:
        is_first: bool = self._store.add(f"{key}/writers", 1) == 1
        if is_first:
            self._store.set(key, f"={value}")  # Some stores take no empty value.
        return is_first
