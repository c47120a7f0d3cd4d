"""A monitor agent's checkpoint: named entries, chunked into a compacted topic. Only changed chunks are written."""

from collections import defaultdict
from collections.abc import Mapping

from xxhash import xxh3_128_digest

from streamdq.core.batch import Batch
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.topics.internal_topic import add_version_prefix, get_state_topic, strip_version_prefix

_CHUNK_BYTES = 4_000_000


class Checkpoint:
    def __init__(self, gate: str, is_observer: bool = False) -> None:
        self._topic = get_state_topic(gate, is_observer)
        self._stored_digests: dict[str, bytes] = {}  # a digest of each record, by key: NAME#CHUNK

    def load_entries(self, cluster: Cluster) -> dict[str, bytes]:
        latest_values: dict[str, bytes | None] = {}
        for batch in self._topic.read(cluster):
            latest_values.update(zip(((key or b"").decode() for key in batch.keys or ()), batch.values, strict=True))
        chunks_by_name: dict[str, dict[int, bytes]] = defaultdict(dict)
        for key, value in latest_values.items():
            if value:
                name, _, chunk_index = key.rpartition("#")
                chunk = chunks_by_name[name][int(chunk_index)] = strip_version_prefix(value)
                self._stored_digests[key] = xxh3_128_digest(chunk)
        return {name: b"".join(chunks[index] for index in sorted(chunks)) for name, chunks in chunks_by_name.items()}

    def build_update_batch(self, entries: Mapping[str, bytes]) -> Batch:
        """Build the records that make the topic contain exactly `entries`. Reload if they are not committed."""
        chunks = {
            f"{name}#{start // _CHUNK_BYTES}": data[start : start + _CHUNK_BYTES]
            for name, data in entries.items()
            for start in range(0, len(data) or 1, _CHUNK_BYTES)
        }
        digests = {key: xxh3_128_digest(chunk) for key, chunk in chunks.items()}
        updates = {
            key: add_version_prefix(chunks[key]) for key in chunks if digests[key] != self._stored_digests.get(key)
        }
        tombstones = dict.fromkeys(self._stored_digests.keys() - chunks.keys())
        self._stored_digests = digests
        return self._topic.build_batch({**updates, **tombstones})
