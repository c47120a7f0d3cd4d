"""Times a scheduled count from offsets against one that reads: python -m benchmarks.scheduled [RECORDS]

It uses the broker in STREAMDQ_KAFKA, such as that of `make services`.
"""

import sys
import time
import uuid
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from streamdq.config.scheduled import ScheduledSettings, compile_check
from streamdq.core.batch import Batch
from streamdq.infra.connections import Connections
from streamdq.infra.kafka.cluster import Cluster, TopicSpec
from streamdq.infra.kafka.writer import Writer
from streamdq.monitoring.scheduled.runner import run_check


def main(record_count: int) -> None:
    connections, topic = Connections.from_environment(), f"benchmark-{uuid.uuid4().hex[:8]}"
    cluster = Cluster(connections)
    cluster.ensure_topic(TopicSpec(topic, 4))
    try:
        with closing(Writer(cluster, None)) as writer:
            for start in range(0, record_count, 50_000):
                values = [b'{"price": %d}' % index for index in range(start, min(start + 50_000, record_count))]
                writer.write(Batch(values, topic))
                writer.flush()
        durations_seconds = {}
        for gapless in (True, False):
            settings = ScheduledSettings(source=f"kafka:{topic}", gapless=gapless)
            check = compile_check("count", settings, Path(), connections)
            start_time = time.perf_counter()
            result = run_check(check, datetime.now(UTC), connections)
            durations_seconds[result.from_offsets] = time.perf_counter() - start_time
            assert result.counts.record_count == record_count
        offsets_seconds, scan_seconds = durations_seconds[True], durations_seconds[False]
        print(f"{record_count:,} records: {offsets_seconds:.2f} s from offsets, {scan_seconds:.2f} s by reading")
        print(f"Offsets are {scan_seconds / offsets_seconds:.1f} times as fast.")
    finally:
        with cluster.use_admin_client() as admin:
            admin.delete_topics([topic])[topic].result()


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
