"""The store that the rendezvous needs, on top of one whose keys can only be set once."""

from __future__ import annotations

from typing import Protocol


class SetOnce(Protocol):
    """`read` gives None for a key that is absent, and `create` False for one that is present."""

    def read(self, key: str, /) -> str | None: ...
    def create(self, key: str, value: str, /) -> bool: ...


class VersionedStore:
    """Keeps a key's values as "key/1", "key/2" and so on. An empty value means absent."""

    def __init__(self, keys: SetOnce) -> None:
        self._keys = keys
        self._versions: dict[str, int] = {}

    def check(self, keys: list[str]) -> bool:
        """Return whether all the keys have values."""
        return all(self._latest(key)[1] for key in keys)

    def compare_set(self, key: str, expected: str, value: str) -> bytes:
        """Behave as torch.distributed.Store.compare_set does."""
        while True:
            version, current = self._latest(key)
            if current != expected:
                return (current or expected).encode()
            if self._keys.create(f"{key}/{version + 1}", value):
                return value.encode()

    def delete_key(self, key: str) -> None:
        """Mark the key as absent, by adding an empty value."""
        while not self._keys.create(f"{key}/{self._latest(key)[0] + 1}", ""):
            pass

    def _latest(self, key: str) -> tuple[int, str]:
        version = self._versions.get(key, 0)
        value = self._keys.read(f"{key}/{version}") if version else None
        if value is None:  # The store may have been cleared.
            version, value = 0, ""
        while (newer := self._keys.read(f"{key}/{version + 1}")) is not None:
            version, value = version + 1, newer
        self._versions[key] = version
        return version, value
