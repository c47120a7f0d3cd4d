"""A brute-force oracle for the rule `max_count`."""

from collections import defaultdict

import numpy as np

from tests.campaign.impressions import COUNT_WINDOW_MS, MAX_COUNT


class CountOracle:
    def __init__(self, workload, clean_indices):
        self._timestamps_ms, self._ip_indices = workload.timestamps_ms, workload.get_ip_indices()
        self._clean_indices_by_ip = self._group_by_ip(clean_indices)

    def find_excess_records(self):
        """Return the clean records that have `MAX_COUNT` others in the window before them."""
        excess_indices = []
        for record_indices in self._clean_indices_by_ip.values():
            times_ms = self._timestamps_ms[record_indices]
            is_excess = times_ms[MAX_COUNT:] - times_ms[:-MAX_COUNT] < COUNT_WINDOW_MS
            excess_indices += record_indices[MAX_COUNT:][is_excess].tolist()
        return excess_indices

    def has_full_window(self, record_index, extra_indices=()):
        """Whether the record is in a window with `MAX_COUNT` records of its address that are clean or extra."""
        ip_index, time_ms = self._ip_indices[record_index], self._timestamps_ms[record_index]
        extra_indices = np.array(extra_indices, np.int64)
        extra_indices = extra_indices[self._ip_indices[extra_indices] == ip_index]
        clean_indices = self._clean_indices_by_ip.get(ip_index, extra_indices[:0])
        times_ms = self._timestamps_ms[np.concatenate([clean_indices, extra_indices])]
        times_ms = times_ms[abs(times_ms - time_ms) < COUNT_WINDOW_MS].tolist()
        return any(
            sum(end_ms - COUNT_WINDOW_MS < other_ms <= end_ms for other_ms in times_ms) >= MAX_COUNT
            for end_ms in [time_ms, *times_ms]
            if end_ms >= time_ms
        )

    def _group_by_ip(self, record_indices):
        """Each group is in time order."""
        groups = defaultdict(list)
        record_indices = record_indices[np.argsort(self._timestamps_ms[record_indices])]
        for record_index, ip_index in zip(
            record_indices.tolist(), self._ip_indices[record_indices].tolist(), strict=True
        ):
            groups[ip_index].append(record_index)
        return {ip_index: np.array(group) for ip_index, group in groups.items()}
