"""A gate's periodic tasks, which run outside the record path. They also detect an outage while the gate is idle."""

import time

from streamdq.config.topology import TopologySettings
from streamdq.core.errors import Unavailable
from streamdq.gate.hanging_transactions import HangingTransactionDetector
from streamdq.gate.pipeline import Pipeline
from streamdq.gate.state import GateState
from streamdq.infra import metrics
from streamdq.infra.claims.manager import ClaimManager
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.kafka.group_consumer import Assignment
from streamdq.infra.references.manager import ReferenceManager
from streamdq.infra.topics.deferred import DeferredTopic

MAINTENANCE_INTERVAL_SECONDS = 2
_STALL_THRESHOLD_SECONDS = 30


class Maintenance:
    def __init__(
        self,
        settings: TopologySettings,
        cluster: Cluster,
        state: GateState,
        claim_manager: ClaimManager | None,
        reference_manager: ReferenceManager | None,
    ) -> None:
        self._settings, self._cluster = settings, cluster
        self._state, self._dependency_status, self._claim_manager = state, state.dependency_status, claim_manager
        self._reference_manager = reference_manager
        self._may_have_deferred = bool(settings.clean)
        output_topics = list(filter(None, (settings.clean, settings.quarantine)))
        self._hanging_detector = HangingTransactionDetector(cluster, output_topics)

    def run_tasks(self, assignment: Assignment | None, pipeline: Pipeline | None) -> None:
        """Measure lag, evict expired claims and references, and report stalled checks and hanging transactions.

        `pipeline` may belong to an earlier assignment, whose watermarks must not evict claims.
        """
        gate_name = self._settings.gate
        assigned_partitions = assignment.partitions if assignment else []
        metrics.PARTITIONS.labels(gate_name).set(len(assigned_partitions))
        self._report_stalled_check(pipeline.evaluation_start_time if pipeline else None)
        try:
            source_topic = self._cluster.get_topic(self._settings.source)
            unprocessed_ranges = self._cluster.get_unprocessed_ranges(self._settings.group, source_topic)
            lag = sum(len(unprocessed_ranges.get(partition, ())) for partition in assigned_partitions)
            metrics.LAG.labels(gate_name).set(lag)
            if self._may_have_deferred:
                self._measure_deferred_lag()
            transaction = pipeline.transaction if pipeline and pipeline.assignment is assignment else None
            watermarks = transaction.committed_watermarks if transaction else {}
            if self._claim_manager:
                self._claim_manager.run_maintenance(watermarks, source_topic.partition_count)
            if self._reference_manager:
                self._reference_manager.run_maintenance(watermarks, source_topic.partition_count)
            self._hanging_detector.check_transactions()
        except Unavailable as cause:
            self._dependency_status.record_outage("run maintenance", cause)
        else:
            self._dependency_status.clear_outage("run maintenance")

    def _measure_deferred_lag(self) -> None:
        pending_offsets = DeferredTopic(self._cluster, self._settings.gate).get_pending_offsets()
        metrics.DEFERRED_LAG.labels(self._settings.gate).set(len(pending_offsets))
        scan = self._state.deferred_scan
        if scan and (not pending_offsets or scan.expiry_offset <= pending_offsets.start):
            self._state.deferred_scan = None
        if pending_offsets:
            self._state.deferred_at = time.monotonic()
        elif not (self._claim_manager or self._reference_manager):  # only earlier rules can have deferred a record
            self._may_have_deferred = False

    def _report_stalled_check(self, evaluation_start_time: float | None) -> None:
        """A Python check that hangs raises nothing, so only its duration reveals it."""
        if evaluation_start_time and time.monotonic() - evaluation_start_time > _STALL_THRESHOLD_SECONDS:
            cause = Unavailable(f"a check has spent over {_STALL_THRESHOLD_SECONDS} s on one batch")
            self._dependency_status.record_outage("run check", cause)
        else:
            self._dependency_status.clear_outage("run check")
