"""The last header of each record that a replay released, format version 1."""

from datetime import datetime
from itertools import repeat

import msgspec

from streamdq.core.batch import Batch, Headers

HEADER_NAME = "streamdq.replay"
VERSION = 1


class ReplayHeader(msgspec.Struct, frozen=True, gc=False):
    version: int
    origin: str  # `topic:partition:offset` in the source
    replayed_at: datetime = msgspec.field(name="at")
    run_id: str = msgspec.field(name="run")


_encode_header, _decode_header = msgspec.json.Encoder().encode, msgspec.json.Decoder(ReplayHeader).decode


def add_replay_header(batch: Batch, replayed_at: datetime, run_id: str) -> list[Headers | None]:
    """Return each record's original headers, followed by its replay header."""
    template = _encode_header(ReplayHeader(VERSION, f"{batch.origin.replace('%', '%%')}:%d:%d", replayed_at, run_id))
    positions = zip(batch.partitions or (), batch.offsets or (), strict=True)
    replay_headers = zip(repeat(HEADER_NAME), map(template.__mod__, positions))
    return [
        [*original_headers, replay_header] if original_headers else [replay_header]
        for original_headers, replay_header in zip(batch.headers or (), replay_headers, strict=True)
    ]


def parse_replay_header(headers: Headers | None) -> ReplayHeader | None:
    """A source record may end with a header of the same form, so only the ledger proves that a record was replayed."""
    if not headers or headers[-1][0] != HEADER_NAME:
        return None
    try:
        replay_header = _decode_header(headers[-1][1] or b"")
    except msgspec.MsgspecError, UnicodeDecodeError, RecursionError:
        return None
    return replay_header if replay_header.version == VERSION and replay_header.replayed_at.tzinfo else None
