from types import SimpleNamespace

from streamdq.infra.references import progress
from streamdq.infra.references.store import Position


def test_a_silent_partition_follows_the_others_a_minute_late(monkeypatch):
    topic_progress = progress.TopicProgress(wait_ms=5000)

    def compute_at(seconds, newest_ms, has_open_transaction=False):
        """Only partition 0 advances. Partition 2 has never had a record."""
        monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: seconds))
        positions = {0: Position(newest_ms, newest_ms), 1: Position(1, 100), 2: Position(0)}
        stable_offsets = {partition: position.offset for partition, position in positions.items()}
        end_offsets = stable_offsets | {1: 1 + has_open_transaction}
        return topic_progress.compute_progress(positions, stable_offsets, end_offsets)

    assert compute_at(0, 100) == compute_at(3600, 100) == 100
    assert compute_at(3601, 5000) == compute_at(3660, 6000) == 100  # an outage ends in one partition first
    assert compute_at(3661, 7000) == 5000
    assert compute_at(3662, 7000, True) == compute_at(4000, 9000, True) == 100
