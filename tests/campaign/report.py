"""A campaign's result, its targets and its text report."""

from dataclasses import dataclass, field
from statistics import median

import numpy as np

RECOVERY_TARGET_SECONDS = 90
KILL_RECOVERY_TARGET_SECONDS = 25  # for a kill that overlaps with no other fault
MEMORY_GROWTH_TARGET = 0.2
_MIN_MEMORY_RUN_SECONDS = 600  # in a shorter run, the first fifth is too short for a worker to warm up


@dataclass
class CampaignResult:
    findings: list[str] = field(default_factory=list)
    record_counts: dict[str, int] = field(default_factory=dict)
    sent_counts: dict = field(default_factory=dict)  # by `RecordKind`
    recoveries: list = field(default_factory=list)  # each round, with its recovery time in seconds
    outage_counts: dict[str, int] = field(default_factory=dict)  # logged outages, by dependency
    memory_samples: list = field(default_factory=list)  # rows of: seconds, MB of each worker, MB of all processes
    duration_seconds: float = 0
    displaced_count: int = 0  # see `OutputVerifier`

    @property
    def fault_count(self):
        return sum(len(fault_round.faults) for fault_round, _ in self.recoveries)


def find_missed_targets(result):
    missed_targets = []
    for fault_round, recovery_seconds in result.recoveries:
        target_seconds = KILL_RECOVERY_TARGET_SECONDS if fault_round.is_single_kill else RECOVERY_TARGET_SECONDS
        if recovery_seconds > target_seconds:
            missed_targets.append(
                f"recovery from {fault_round.name} took {recovery_seconds:.1f} s; the target is {target_seconds} s"
            )
    if result.memory_samples and result.memory_samples[-1][0] >= _MIN_MEMORY_RUN_SECONDS:
        baseline_mb, final_mb = _measure_memory_growth(result.memory_samples)
        if final_mb > baseline_mb * (1 + MEMORY_GROWTH_TARGET):
            missed_targets.append(
                f"worker 1 grew from {baseline_mb:.0f} to {final_mb:.0f} MB; the target is {MEMORY_GROWTH_TARGET:.0%}"
            )
    return missed_targets


def _measure_memory_growth(memory_samples):
    """Worker 1's median MB in the tenth of the run that follows the first fifth, and in the last tenth."""
    segments = np.array_split(np.array(memory_samples)[:, 1], 10)
    return np.median(segments[2]), np.median(segments[-1])


def format_report(result):
    sent_text = ", ".join(f"{count:,} {kind.name.lower()}" for kind, count in result.sent_counts.items())
    counts_text = ", ".join(f"{count:,} {name}" for name, count in result.record_counts.items())
    outages_text = ", ".join(f"{name} {count}" for name, count in result.outage_counts.items())
    lines = [
        f"\n{result.fault_count} faults in {result.duration_seconds:.0f} s: {counts_text}.",
        f"Records sent: {sent_text}.",
        f"Over max_count only with an uncommitted record that failed later: {result.displaced_count:,}.",
        f"Outages that workers logged: {outages_text}.",
    ]
    lines += _format_recovery_table(result.recoveries)
    lines += _format_memory_table(result.memory_samples)
    finding_lines = [f"FOUND {finding}" for finding in result.findings] or ["Every guarantee held."]
    target_lines = [f"MISSED {target}" for target in find_missed_targets(result)]
    return "\n".join([*lines, "", *finding_lines, *target_lines])


def _format_recovery_table(recoveries):
    durations_by_fault = {}
    for fault_round, recovery_seconds in recoveries:
        fault_name = fault_round.name if len(fault_round.faults) == 1 else "overlapping"
        durations_by_fault.setdefault(fault_name, []).append(recovery_seconds)
    yield "\nSeconds from a fault's end until every partition had cleared its backlog and passed a new record"
    yield f"{'':24}{'rounds':>8}{'median':>8}{'worst':>8}"
    for fault_name, durations_seconds in sorted(durations_by_fault.items()):
        yield f"{fault_name:24}{len(durations_seconds):8}{median(durations_seconds):8.1f}{max(durations_seconds):8.1f}"


def _format_memory_table(memory_samples):
    if len(memory_samples) >= 10:
        yield "\nResident MB in each fifth of the run, as median/peak"
        segments = np.array_split(np.array(memory_samples), 5)
        for column_index, name in enumerate(["worker 1, never killed", "worker 2", "worker 3", "all processes"], 1):
            columns = [segment[:, column_index] for segment in segments]
            cells = [f"{np.median(column):.0f}/{column.max():.0f}" for column in columns]
            yield f"{name:24}" + "".join(f"{cell:>11}" for cell in cells)
        baseline_mb, final_mb = _measure_memory_growth(memory_samples)
        yield f"Worker 1 had {baseline_mb:.0f} MB after the first fifth, and {final_mb:.0f} MB at the end."
