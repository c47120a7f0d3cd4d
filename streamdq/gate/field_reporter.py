"""Reports the fields for which a batch has no value. The monitor leader combines the reports of all workers."""

import time

from streamdq.core.engine import Engine
from streamdq.core.path_suggestions import PathSample
from streamdq.core.verdicts import Verdicts
from streamdq.infra.topics.summaries import FieldReport

_MAX_SAMPLED_VALUES = 10_000
_MIN_SAMPLE_INTERVAL_SECONDS = 1
_MAX_DUTY_CYCLE = 0.001  # of the search for suggestions, which never ends if a field is merely optional


class FieldReporter:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._next_sample_time = engine, 0.0
        self._indices = {path: index for index, path in enumerate(engine.rules.columns_by_path)}

    def build_report(self, verdicts: Verdicts) -> FieldReport | None:
        """Return None if no record was decoded."""
        if not (record_count := verdicts.readable_count):
            return None
        engine, record_counts = self._engine, self._engine.find_unmatched_paths(verdicts)
        report = FieldReport(engine.rules.fingerprint, record_count, [self._indices[path] for path in record_counts])
        if engine.rules.cases:
            report.record_counts = list(record_counts.values())
        paths = [path for path, count in record_counts.items() if count]
        if paths and time.monotonic() >= self._next_sample_time:
            start_cpu_seconds = time.thread_time()
            sample = PathSample(engine.rules, engine.format, _MAX_SAMPLED_VALUES)
            sample.add_records(verdicts.batch, verdicts.readable)
            report.suggestions = {self._indices[path]: text for path, text in sample.suggest_paths(paths).items()}
            interval_seconds = (time.thread_time() - start_cpu_seconds) / _MAX_DUTY_CYCLE
            self._next_sample_time = time.monotonic() + max(interval_seconds, _MIN_SAMPLE_INTERVAL_SECONDS)
        return report
