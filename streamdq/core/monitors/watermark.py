"""The monitors' time is the gate's progress, so it advances on an idle topic and is delayed by consumer lag."""

from collections.abc import Mapping

from msgspec import Struct, field


class PartitionProgress(Struct, array_like=True):
    """The progress of one source partition in one commit, in Kafka timestamps."""

    start_ms: int  # where the commit's records begin
    watermark_ms: int  # every record with an earlier timestamp has been processed
    is_from_beginning: bool  # the partition has no earlier records


class Watermark(Struct):
    partition_count: int = field(name="partitions", default=0)
    partition_watermarks: dict[int, int] = field(name="reached", default_factory=dict)
    first_reports: dict[int, PartitionProgress] = field(default_factory=dict)
    observed_from_ms: int | None = field(name="began", default=None)  # from when every partition has been observed
    time_ms: int | None = field(name="time", default=None)

    def record_progress(self, partition_count: int, progress: Mapping[int, PartitionProgress]) -> None:
        self.partition_count = partition_count
        for partition, report in progress.items():
            previous_ms = self.partition_watermarks.get(partition, report.watermark_ms)
            self.partition_watermarks[partition] = max(previous_ms, report.watermark_ms)
            if self.observed_from_ms is None:
                self.first_reports.setdefault(partition, report)

    def advance_time(self, wall_clock_ms: int) -> None:
        """Sets `time_ms` to the minimum partition watermark, capped at `wall_clock_ms`. It never decreases."""
        partitions = range(self.partition_count)
        if not partitions or any(partition not in self.partition_watermarks for partition in partitions):
            return
        if self.observed_from_ms is None:
            reports, self.first_reports = self.first_reports.values(), {}
            resumed_starts_ms = [report.start_ms for report in reports if not report.is_from_beginning]
            self.observed_from_ms = max(resumed_starts_ms, default=min(report.start_ms for report in reports))
        min_watermark_ms = min(wall_clock_ms, *(self.partition_watermarks[partition] for partition in partitions))
        self.time_ms = min_watermark_ms if self.time_ms is None else max(self.time_ms, min_watermark_ms)
