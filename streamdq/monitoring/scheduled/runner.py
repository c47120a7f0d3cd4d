"""One run of a check: reads its source, and computes each monitor's measurements without evaluating them."""

import time
from datetime import datetime
from itertools import islice

import msgspec
import numpy as np

from streamdq.config.scheduled import ScheduledCheck
from streamdq.core.claims import NO_TIMESTAMP
from streamdq.core.engine import Engine
from streamdq.core.errors import Unavailable
from streamdq.core.monitors.aggregates import Aggregates
from streamdq.core.monitors.check_evaluator import ARRIVED_MONITOR, RAN_MONITOR, RunMeasurements
from streamdq.core.monitors.groups import GroupIndex
from streamdq.core.monitors.monitor import Monitor
from streamdq.core.monitors.summary import OVERFLOW_GROUP, Summarizer, Summary
from streamdq.core.monitors.window import measure_aggregates
from streamdq.core.rule_counts import RuleCounts
from streamdq.core.units import to_epoch_ms
from streamdq.core.unmatched_fields import UnmatchedField, UnmatchedFieldFinder
from streamdq.core.verdicts import Verdicts
from streamdq.infra.backoff import iter_backoff_seconds
from streamdq.infra.clock import get_now_ms
from streamdq.infra.connections import Connections
from streamdq.infra.kafka.cluster import Cluster
from streamdq.monitoring.scheduled.offset_count import count_by_offsets
from streamdq.monitoring.scheduled.period import Period

_MAX_BACKOFF_SECONDS = 60


class CheckResult(msgspec.Struct, kw_only=True):
    measurements: dict[str, RunMeasurements] = msgspec.field(name="measured")  # an omitted monitor keeps its state
    error: str | None = None
    counts: RuleCounts = msgspec.field(default_factory=RuleCounts)  # records that no rule evaluated count as clean
    fingerprint: str | None = None
    from_offsets: bool = False
    unmatched_fields: list[UnmatchedField] = []

    @classmethod
    def from_error(cls, check: str, cause: str) -> CheckResult:
        """A run that aborted has no measurements of the data, so only `RAN_MONITOR` is evaluated."""
        measurements = RunMeasurements([""], [np.inf], [0], f"could not run: {cause}")
        return cls(measurements={f"{check}.{RAN_MONITOR}": measurements}, error=cause)


def run_check(check: ScheduledCheck, scheduled_at: datetime, connections: Connections) -> CheckResult:
    """Raises `StreamdqError` if the source cannot be read."""
    period = Period.from_check(check, scheduled_at)
    for delay_seconds in islice(iter_backoff_seconds(5, _MAX_BACKOFF_SECONDS), check.settings.retries):
        try:
            return _measure_period(period, connections)
        except Unavailable:
            time.sleep(delay_seconds)
    return _measure_period(period, connections)


def _measure_period(period: Period, connections: Connections) -> CheckResult:
    check, settings = period.check, period.check.settings
    ran_monitor, *monitors = check.rules.monitors
    accumulators = [_MonitorAccumulator(monitor) for monitor in monitors if not _is_total_count(monitor)]
    measurements = {ran_monitor.name: RunMeasurements([""], [0], [0])}
    result = CheckResult(measurements=measurements, fingerprint=check.rules.fingerprint)
    count = None
    if settings.gapless and not accumulators:
        count = count_by_offsets(Cluster(connections), period.location.removeprefix("kafka:"), period.range_ms)
    if count is not None:
        result.counts.clean_count, result.from_offsets = count, True
    elif (source := period.open(connections)) and not accumulators:
        result.counts.clean_count = sum(map(len, source.batches()))
    elif source:
        result.counts = RuleCounts.from_rules(check.rules)
        engine = Engine(check.rules, source.format)
        field_finder = UnmatchedFieldFinder(engine)
        for verdicts in engine.evaluate_and_deduplicate(source.batches(check.rules)):
            field_finder.add_verdicts(verdicts)
            result.counts.merge_counts(RuleCounts.from_verdicts(verdicts))
            _accumulate_verdicts(accumulators, verdicts)
        result.unmatched_fields = field_finder.list_fields()
    record_count = result.counts.record_count
    # Missing data fires one alert, however many monitors would detect it.
    is_missing = not record_count and settings.min_records
    for monitor in filter(_is_total_count, monitors):
        if not is_missing or monitor.name == f"{check.name}.{ARRIVED_MONITOR}":
            measurements[monitor.name] = RunMeasurements([""], [record_count], [record_count])
    if not is_missing:
        for accumulator in accumulators:
            measurements[accumulator.monitor.name] = accumulator.compute_measurements(to_epoch_ms(period.until))
    return result


def _is_total_count(monitor: Monitor) -> bool:
    return monitor.settings.measure == "count" and not monitor.group_column


def _accumulate_verdicts(accumulators: list[_MonitorAccumulator], verdicts: Verdicts) -> None:
    now_ms, event_time = get_now_ms(), accumulators[0].monitor.event_time
    default_summarizer = Summarizer(verdicts, event_time, now_ms)
    for accumulator in accumulators:
        summarizer = default_summarizer
        if accumulator.monitor.settings.measure == "age":  # a missing or future timestamp must not count as recent
            summarizer = Summarizer(verdicts, event_time, now_ms=None)
            is_future = summarizer.timestamps_ms > now_ms
            summarizer.timestamps_ms = np.where(is_future, NO_TIMESTAMP, summarizer.timestamps_ms)
        accumulator.add_summary(summarizer.summarize_batch(accumulator.monitor))


class _MonitorAccumulator:
    """A monitor's summaries, merged over the whole run."""

    def __init__(self, monitor: Monitor) -> None:
        self.monitor, self._groups = monitor, GroupIndex()
        self._groups.assign_ids(monitor.expected_groups)
        self._partial_aggregates, self._unmerged_size = [Aggregates.create_empty(monitor.measure.statistic_count)], 0

    def add_summary(self, summary: Summary) -> None:
        aggregates = summary.aggregates.with_slice_start(0)
        group_ids = self._groups.assign_ids(summary.group_names)[aggregates.group_ids]
        self._partial_aggregates.append(aggregates.with_group_ids(group_ids))
        self._unmerged_size += len(aggregates) + 100
        if self._unmerged_size > len(self._partial_aggregates[0]):
            self._merge_aggregates()

    def compute_measurements(self, end_ms: int) -> RunMeasurements:
        group_ids = self._groups.ids_by_name
        values, record_counts = measure_aggregates(self.monitor, self._groups, self._merge_aggregates(), end_ms)
        if (overflow_group_id := group_ids.get(OVERFLOW_GROUP)) is not None:
            values[overflow_group_id] = np.inf
        return RunMeasurements(list(group_ids), values.tolist(), record_counts.tolist())

    @np.errstate(all="ignore")
    def _merge_aggregates(self) -> Aggregates:
        merged = self.monitor.measure.merge_aggregates(Aggregates.concat_parts(self._partial_aggregates))
        self._partial_aggregates, self._unmerged_size = [merged], 0
        return merged
