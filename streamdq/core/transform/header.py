"""The header of a clean record that a transform or a mask changed. Its value is the record's source position.

It has no digest of the original, from which a search could recover a masked value.
"""

import re
from dataclasses import replace
from operator import ne

import numpy as np

from streamdq.core.batch import Batch, Headers

HEADER_NAME = "streamdq.transform"
_MAX_HEADER_BYTES = len(HEADER_NAME) + 60  # without the topic's name
_match_origin = re.compile(rb"(.+):([0-9]{1,10}):([0-9]{1,18})").fullmatch


def add_transform_header(original: Batch, changed: Batch) -> Batch:
    """Return `changed`, with the header appended to each record that differs from `original`."""
    if changed is original or changed.headers is None:
        return changed
    is_changed, has_same_envelope = np.zeros(len(original), bool), True
    for old, new in ((original.keys, changed.keys), (original.headers, changed.headers)):
        if old is not new:
            is_changed |= np.fromiter(map(ne, old or (), new or (), strict=True), bool, len(original))
            has_same_envelope = False
    is_changed |= np.fromiter(map(ne, original.values, changed.values, strict=True), bool, len(original))
    rows, headers = np.flatnonzero(is_changed).tolist(), list(changed.headers)
    origin = original.origin.encode(errors="replace")
    partitions, offsets = original.partitions, original.offsets or range(len(original))
    for row in rows:  # `format_position`, without its cost for each record
        position = (
            b"%b:%d:%d" % (origin, partitions[row], offsets[row]) if partitions else b"%b:%d" % (origin, offsets[row])
        )
        old_headers, header = headers[row], (HEADER_NAME, position)
        headers[row] = [*old_headers, header] if old_headers else [header]
    output = replace(changed, headers=headers)
    if has_same_envelope and rows and original.keys is not None:  # a looser bound, which saves measuring every record
        value_bytes = max(map(len, map(changed.values.__getitem__, rows)))
        output.max_record_bytes = original.max_record_bytes + value_bytes + _MAX_HEADER_BYTES + len(origin)
    return output


def parse_transform_header(headers: Headers | None, topic: bytes) -> tuple[int, int] | None:
    """Return the partition and offset if the last of `headers` names a record of `topic`."""
    if not headers or headers[-1][0] != HEADER_NAME:
        return None
    match = _match_origin(headers[-1][1] or b"")
    return (int(match[2]), int(match[3])) if match and match[1] == topic else None
