"""Restores the state of a gate's monitors from its checkpoint, and writes the changes back."""

from streamdq.config.topology import Topology
from streamdq.core.batch import Batch
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.topics.state import Checkpoint
from streamdq.monitoring.state import MonitorState


class Checkpointer:
    def __init__(self, topology: Topology, cluster: Cluster) -> None:
        gate = topology.settings.gate
        self._checkpoint = Checkpoint(gate, topology.settings.is_observe_only)
        self.state = MonitorState(gate, topology.monitors, self._checkpoint.load_entries(cluster))
        # The time since an earlier shadow run was not observed, so it must not count as a period without records.
        if (topology.shadow_start_ms or 0) > (self.state.watermark.time_ms or 0):
            self.state = MonitorState(gate, topology.rules.monitors, {})

    def build_batch(self, *, is_final: bool) -> Batch:
        return self._checkpoint.build_update_batch(self.state.dump_checkpoint(is_final=is_final))
