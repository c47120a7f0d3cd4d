"""The groups of a monitor. Each has an id, which indexes the monitor's arrays."""

from collections.abc import Iterable

import msgspec
import numpy as np

from streamdq.core.batch import IntArray, Mask
from streamdq.core.monitors.aggregates import pad_array
from streamdq.core.monitors.monitor import MAX_GROUPS
from streamdq.core.monitors.summary import OVERFLOW_GROUP


class GroupIndex:
    def __init__(self) -> None:
        self.names: list[str | None] = []  # None where a group was evicted
        self.ids_by_name: dict[str, int] = {}
        self.first_seen_ms, self.last_seen_ms = np.empty(0), np.empty(0)  # inf and -inf until there is a record
        self._free_ids: list[int] = []

    def __len__(self) -> int:
        return len(self.names)

    def assign_ids(self, names: Iterable[str]) -> IntArray:
        """Returns the id of each name, adding new names. Beyond `MAX_GROUPS`, they map to `OVERFLOW_GROUP`."""
        group_ids = [self.ids_by_name[name] if name in self.ids_by_name else self._add_group(name) for name in names]
        self.first_seen_ms = pad_array(self.first_seen_ms, len(self), np.inf)
        self.last_seen_ms = pad_array(self.last_seen_ms, len(self), -np.inf)
        return np.array(group_ids, np.int64)

    def record_timestamps(self, group_ids: IntArray, timestamps_ms: IntArray) -> None:
        np.minimum.at(self.first_seen_ms, group_ids, timestamps_ms.astype(np.float64))
        np.maximum.at(self.last_seen_ms, group_ids, timestamps_ms.astype(np.float64))

    def compute_active_mask(self) -> Mask:
        active_mask = np.ones(len(self), bool)
        active_mask[self._free_ids] = False
        return active_mask

    def evict_groups(self, group_ids: IntArray) -> None:
        for group_id in group_ids.tolist():
            del self.ids_by_name[str(self.names[group_id])]
            self.names[group_id] = None
            self._free_ids.append(group_id)
        self.first_seen_ms[group_ids], self.last_seen_ms[group_ids] = np.inf, -np.inf

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode((self.names, self.first_seen_ms.tolist(), self.last_seen_ms.tolist()))

    def load_bytes(self, data: bytes) -> None:
        self.names, first_seen, last_seen = msgspec.msgpack.decode(data)
        self.first_seen_ms, self.last_seen_ms = np.array(first_seen, np.float64), np.array(last_seen, np.float64)
        self.ids_by_name = {name: group_id for group_id, name in enumerate(self.names) if name is not None}
        self._free_ids = [group_id for group_id, name in enumerate(self.names) if name is None]

    def _add_group(self, name: str) -> int:
        if len(self.ids_by_name) >= MAX_GROUPS:
            name = OVERFLOW_GROUP
        if name not in self.ids_by_name:
            if not self._free_ids:
                self._free_ids.append(len(self.names))
                self.names.append(None)
            self.ids_by_name[name] = self._free_ids.pop()
            self.names[self.ids_by_name[name]] = name
        return self.ids_by_name[name]
