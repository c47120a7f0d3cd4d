import pytest

from streamdq.core.monitors.watermark import PartitionProgress, Watermark
from tests.core.monitors.timeline import MonitorSimulator, make_record

COUNT_MONITOR = {"measure": "count", "window": "10s", "every": "1s", "min": 1}


def advance_watermark(watermark, wall_time, *partition_watermarks):
    progress = [PartitionProgress(0, partition_watermark, True) for partition_watermark in partition_watermarks]
    watermark.record_progress(2, dict(enumerate(progress)))
    watermark.advance_time(wall_time)
    return watermark.time_ms


def test_the_watermark_is_the_minimum_over_all_partitions():
    watermark = Watermark()
    assert advance_watermark(watermark, 100, 50) is None
    assert advance_watermark(watermark, 100, 50, 30) == 30


def test_the_watermark_is_monotonic_and_bounded_by_wall_time():
    watermark = Watermark()
    assert [advance_watermark(watermark, 100, 900, 900), advance_watermark(watermark, 90, 10, 10)] == [100, 100]


@pytest.mark.parametrize(("is_complete", "expected_start"), [(True, 10), (False, 40)])
def test_observation_begins_once_no_partition_has_unseen_records(is_complete, expected_start):
    watermark = Watermark()
    progress = {0: PartitionProgress(10, 50, True), 1: PartitionProgress(40, 50, is_complete)}
    watermark.record_progress(2, progress)
    watermark.advance_time(100)
    assert watermark.observed_from_ms == expected_start


@pytest.mark.parametrize("settings", [COUNT_MONITOR, {"measure": "age", "window": "10s", "max": "10s"}])
def test_no_traffic_after_one_record_fires_on_time(settings):
    simulator = MonitorSimulator(settings).send([make_record(5)])
    assert simulator.advance_to(advance_watermark(Watermark(), 60, 60, 60)).incident_intervals == [(None, 16, None)]


def test_a_future_record_counts_at_arrival_time_and_does_not_mask_missing_traffic():
    simulator = MonitorSimulator(COUNT_MONITOR)
    simulator.send([make_record(86_400)], arrival_seconds=0)
    simulator.send([make_record(second) for second in range(10)])
    assert simulator.advance_to(10).latest_values == {"": 11}
    assert simulator.advance_to(90_000).incident_intervals == [(None, 20, None)]


def test_processing_a_backlog_opens_no_incident():
    simulator = MonitorSimulator(COUNT_MONITOR | {"window": "1m", "every": "30s", "min": 60})
    watermark = Watermark()
    partition_watermarks = [0, 0]
    for partition in (0, 1):  # one partition is read to its end before the other starts
        for start in range(0, 3600, 600):
            simulator.send([make_record(second) for second in range(start + partition, start + 600, 2)])
            partition_watermarks[partition] = start + 600
            simulator.advance_to(advance_watermark(watermark, 3600, *partition_watermarks))
    assert (simulator.latest_values, simulator.incidents) == ({"": 60}, [])


def test_a_late_record_counts_in_subsequent_windows():
    simulator = MonitorSimulator(COUNT_MONITOR).advance_to(30)
    simulator.send([make_record(25), make_record(5)], arrival_seconds=30).advance_to(31)
    assert (simulator.latest_values, simulator.evaluator.window.late_record_count) == ({"": 1}, 1)
