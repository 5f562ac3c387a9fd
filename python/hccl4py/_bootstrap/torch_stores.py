"""torch's stores, as the rendezvous needs them."""

from __future__ import annotations

from typing import Any

from torch.distributed import FileStore, HashStore, PrefixStore, TCPStore

from .rendezvous import Store


def host_of(store: Any) -> str:
    """Return where the store is served; "" if it is not on the network, or does not say."""
    store = _innermost(store)
    return str(store.host) if isinstance(store, TCPStore) else ""


def is_private(store: Any) -> bool:
    """Return whether the store is known not to be on the network."""
    return isinstance(_innermost(store), FileStore | HashStore)


def with_all_calls(store: Any) -> Store:
    """A store that a program has written may have only the calls that Gloo needs."""
    is_torchs = isinstance(_innermost(store), TCPStore | FileStore | HashStore)
    return store if is_torchs else _VersionedStore(store)


def _innermost(store: Any) -> Any:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store


class _VersionedStore:
    """Made of set, get and add. A key's values are numbered, and an empty one means none."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._versions: dict[str, int] = {}

    def check(self, keys: list[str]) -> bool:
        return all(self._latest(key)[1] for key in keys)

    def compare_set(self, key: str, expected: str, value: str) -> bytes:
        while True:
            version, current = self._latest(key)
            if current != expected:
                return (current or expected).encode()
            if self._replace(key, version, value):
                return value.encode()

    def delete_key(self, key: str) -> None:
        while not self._replace(key, self._latest(key)[0], ""):
            pass

    def _latest(self, key: str) -> tuple[int, str]:
        version = self._versions.get(key, 0)
        while self._store.add(f"{key}/{version + 1}/writers", 0):
            version += 1
        self._versions[key] = version
        # get waits, if the version's writer has yet to set it.
        return version, self._store.get(f"{key}/{version}").decode()[1:] if version else ""

    def _replace(self, key: str, version: int, value: str) -> bool:
        """Return False if another rank has replaced that version first."""
        is_first: bool = self._store.add(f"{key}/{version + 1}/writers", 1) == 1
        if is_first:
            self._store.set(f"{key}/{version + 1}", f"={value}")  # Some stores take no empty value.
        return is_first
