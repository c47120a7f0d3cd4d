"""Ledger entries that list open quarantined records, so that their expiry can be reported once they are deleted."""

import msgspec

from streamdq.infra.topics.internal_topic import JsonTopic
from streamdq.infra.topics.ledger import ResolvedOffsets, get_ledger_topic


class ExpiryEntry(msgspec.Struct, kw_only=True):
    """A listed record has expired if the quarantine topic no longer has it, and no `LedgerEntry` resolves it."""

    version: int = 1
    expiring: ResolvedOffsets


def get_expiry_topic(gate: str) -> JsonTopic[ExpiryEntry]:
    """This is the ledger's topic. A reader of either type of entry skips the other."""
    name = get_ledger_topic(gate).name
    return JsonTopic(name, is_compacted=False, value_type=ExpiryEntry, get_key=lambda _: "expiry")
