"""Generate traffic with duplicate and invalid records, and verify a gate's delivery guarantees for it."""

import json
import random
from collections import Counter

from tests.harness import Record

RULES = """
fields:
  id:    {type: integer, required: true, unique_within: 1h}
  price: {type: number, min: 0}
"""


class TrafficGenerator:
    """A record's key is its sequence number. 10% of records repeat an id, and 5% are invalid."""

    def __init__(self, gate, partition_count=1):
        self._gate = gate
        self._partition_count = partition_count
        self._rng = random.Random(0)
        self.sent_records = []

    def send(self, record_count):
        records = [self._generate_record(len(self.sent_records) + index) for index in range(record_count)]
        self.sent_records += self._gate.send(records)

    def verify_outputs(self):
        """Assert that each record is in one output, once and in order, and that each valid id is in clean once."""
        self._gate.wait_until_drained()
        clean_records, quarantined_records = self._gate.read_clean(), self._gate.read_quarantine()
        sent_by_key = {record.key: record for record in self.sent_records}
        delivery_counts = Counter(record.key for record in clean_records + quarantined_records)
        lost_keys = [key for key in sent_by_key if not delivery_counts[key]]
        duplicated_keys = [key for key, count in delivery_counts.items() if count > 1]
        assert not lost_keys and not duplicated_keys, f"lost {lost_keys[:5]}, duplicated {duplicated_keys[:5]}"

        for output_records in (clean_records, quarantined_records):
            source_positions = [(record.partition, sent_by_key[record.key].offset) for record in output_records]
            assert all(map(tuple.__lt__, source_positions, source_positions[1:], strict=False)), "out of order"
            assert all(record.partition == sent_by_key[record.key].partition for record in output_records)
        assert all(record.content == sent_by_key[record.key].content for record in clean_records)
        assert all(record.origin == sent_by_key[record.key].position for record in quarantined_records)

        assert all(map(_is_valid, clean_records))
        clean_id_counts = Counter(map(_get_record_id, clean_records))
        assert not [record_id for record_id, count in clean_id_counts.items() if count > 1], "clean has duplicate ids"
        valid_ids = {_get_record_id(record) for record in self.sent_records if _is_valid(record)}
        assert not valid_ids - clean_id_counts.keys(), "valid ids are missing from the clean topic"
        assert all(record.rules == ["id.unique_within"] for record in quarantined_records if _is_valid(record))

    def _generate_record(self, sequence_number):
        rng = self._rng
        # Half of the duplicates are close enough to the original to race with it in another worker.
        duplicate_id = max(sequence_number - rng.randint(1, rng.choice([20, sequence_number + 1])), 0)
        value = {
            "id": duplicate_id if rng.random() < 0.1 else sequence_number,
            "price": -1 if rng.random() < 0.05 else 1,
        }
        return Record(value, b"%d" % sequence_number, partition=rng.randrange(self._partition_count))


def _get_record_id(record):
    return json.loads(record.value)["id"]


def _is_valid(record):
    return b'"price": -1' not in record.value
