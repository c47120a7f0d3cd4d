"""Decodes the field that a reference names from the records of the other topic."""

from streamdq.core.batch import Batch
from streamdq.core.engine import Engine
from streamdq.core.formats.base import Format
from streamdq.core.references import Values
from streamdq.core.rules.reference import Reference
from streamdq.core.ruleset import DECODE_RULE, RuleSet
from streamdq.infra.clock import get_now_ms


class ValueDecoder:
    """Not thread-safe, because a format may keep state during a batch."""

    def __init__(self, reference: Reference, record_format: Format) -> None:
        self._encode_ids, column = reference.encode_referenced_ids, reference.referenced_column
        self._is_envelope = column.path.is_envelope
        self._engine = Engine(RuleSet((), {column.path: column}, None, ""), record_format)

    def decode_values(self, batch: Batch) -> Values:
        """A tombstone has no value, and a record that does not decode has only its key and headers."""
        if not len(batch):
            return Values.from_parts([])
        verdicts = self._engine.decode_batch(batch)
        row_mask = verdicts.outcomes[DECODE_RULE].checked if self._is_envelope else verdicts.decoded
        return Values.from_table(verdicts.table, self._encode_ids, row_mask, get_now_ms())
