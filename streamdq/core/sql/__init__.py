"""SQL expressions over one record's fields: parsed, type-checked into a tree, and evaluated a column at a time."""

from streamdq.core.sql.expressions import Formula, SqlPredicate, parse_assignments
from streamdq.core.sql.vectors import SqlType

__all__ = ["Formula", "SqlPredicate", "SqlType", "parse_assignments"]
