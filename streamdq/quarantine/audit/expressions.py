"""Polars helpers for the snapshot rows, shared by the reconciliations."""

from itertools import starmap

import polars as pl
from polars import col

from streamdq.quarantine.audit.report import MAX_FINDINGS_PER_TYPE, AuditReport, FindingType
from streamdq.quarantine.audit.snapshot import RowRole, TopicRange

MAX_OFFSET = 2**62  # greater than any real offset
ORIGIN_KEY = ["origin_partition", "origin_offset", "timestamp"]


def has_role(*roles: RowRole) -> pl.Expr:
    return col("role").is_in([role.value for role in roles])


def is_below_offsets(offsets: dict[int, int], prefix: str = "") -> pl.Expr:
    return col(f"{prefix}offset") < col(f"{prefix}partition").replace_strict(offsets, default=0, return_dtype=pl.Int64)


def split_rows(rows: pl.DataFrame, condition: pl.Expr) -> tuple[pl.DataFrame, pl.DataFrame]:
    return rows.filter(condition), rows.remove(condition)


def update_minimum[Key](offsets: dict[Key, int], key: Key, offset: int) -> None:
    offsets[key] = min(offset, offsets.get(key, offset))


def report_rows(
    report: AuditReport, finding_type: FindingType, topic_range: TopicRange, rows: pl.DataFrame, detail: str
) -> None:
    positions = rows.select("partition", "offset").sort("partition", "offset").head(MAX_FINDINGS_PER_TYPE).rows()
    report.add_findings(finding_type, len(rows), starmap(topic_range.format_position, positions), detail)
