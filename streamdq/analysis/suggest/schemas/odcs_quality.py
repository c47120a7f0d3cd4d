"""Converts a contract's quality rules. A limit of zero gives a check; a percentage gives a warning and a monitor."""

import re
from typing import Any

from streamdq.analysis.suggest.draft import ROOT_PATH, Draft, to_sql_identifier, to_sql_literal
from streamdq.analysis.suggest.schemas.contract import Element, Quality
from streamdq.core.paths import Path

ID_WINDOW = "1d"
ID_WINDOW_COMMENT = "unique in the contract; review the window"
_METRIC_ALIASES = {"nullCheck": "nullValues", "validValues": "invalidValues", "duplicateCount": "duplicateValues"}
_COUNT_QUERY = re.compile(r"select\s+count\(\s*[*1]\s*\)\s+from\s+(\S+)\s+where\s(.+)", re.IGNORECASE | re.DOTALL)


def add_quality_rule(draft: Draft, quality: Quality, path: Path, parent: Element, siblings: dict[str, Path]) -> None:
    metric = quality.metric or quality.rule or quality.type
    metric = _METRIC_ALIASES.get(metric, metric)  # the aliases are legacy names
    max_failure_percent = _get_max_failure_percent(quality)
    if metric == "sql":
        check = _build_count_query_check(quality, path, parent)
    else:
        check = _build_metric_check(metric, quality, path, siblings)
    if not check or max_failure_percent is None:
        reason = f"the {' '.join(filter(None, (quality.engine, metric)))} quality rule"
        if check:
            reason += ", whose limit is neither zero nor a maximum percentage"
        description = quality.description or quality.name or quality.query
        draft.record_omission(path, f"{reason} ({description})" if description else reason)
        return
    if "required" in check and (condition := draft.get_required_condition(path)):
        check["when"] = condition
    if max_failure_percent or (quality.severity or "").lower() in ("info", "warning", "warn"):
        check["on_fail"] = "warn"
    comment = ID_WINDOW_COMMENT if "unique_within" in check else quality.description or ""
    name = draft.add_check((quality.name or f"{path}.{metric}".lstrip("."))[:250], check, comment)
    if name and max_failure_percent:
        monitor = {"measure": "fail_rate", "rule": name, "window": "1h", "max": f"{max_failure_percent:g}%"}
        draft.add_monitor(name, monitor, "the contract's limit; review the window")


def _get_max_failure_percent(quality: Quality) -> float | None:
    """The percentage of records that may fail, or None if the limit cannot be expressed as one."""
    lower_bounds = (quality.must_be_greater_than, quality.must_be_greater_or_equal_to, quality.must_be_between)
    if any(limit is not None for limit in (*lower_bounds, quality.must_not_be, quality.must_not_be_between)):
        return None
    if quality.must_be is not None:
        return 0 if quality.must_be == 0 else None
    exclusive_max, inclusive_max = quality.must_be_less_than, quality.must_be_less_or_equal_to
    if quality.unit == "percent":
        return exclusive_max or inclusive_max or 0
    return 0 if exclusive_max in (None, 1) and not inclusive_max else None


def _build_metric_check(metric: str, quality: Quality, path: Path, siblings: dict[str, Path]) -> dict[str, Any]:
    """The settings of a check that fails the records that `metric` counts. Empty if there is no equivalent."""
    arguments, field_setting = quality.arguments, {"field": path.text}
    if path == ROOT_PATH:
        names = _get_non_null_values(arguments.get("properties"))
        if metric != "duplicateValues" or not names or not all(str(name) in siblings for name in names):
            return {}
        return {"fields": [siblings[str(name)].text for name in names], "unique_within": ID_WINDOW}
    match metric:
        case "nullValues":
            return field_setting | {"required": True}
        case "duplicateValues":
            return field_setting | {"unique_within": ID_WINDOW}
        case "missingValues":
            missing_literals = ", ".join(map(to_sql_literal, _get_non_null_values(arguments.get("missingValues"))))
            if not missing_literals:
                return field_setting | {"required": True}
            not_null_clause = f"{to_sql_identifier(path)} is not null and " * (None in arguments["missingValues"])
            return {"sql": f"{not_null_clause}{to_sql_identifier(path)} not in ({missing_literals})"}
        case "invalidValues":
            allowed_values = _get_non_null_values(arguments.get("validValues", quality.valid_values))
            keywords = {"one_of": allowed_values, "pattern": arguments.get("pattern")}
            specified_keywords = {keyword: value for keyword, value in keywords.items() if value}
            return field_setting | specified_keywords if specified_keywords else {}
    return {}


def _build_count_query_check(quality: Quality, path: Path, table: Element) -> dict[str, Any]:
    """Converts a query that counts the invalid rows of `table` to a check that negates its WHERE clause."""
    query_match = _COUNT_QUERY.fullmatch(quality.query.strip().removesuffix(";"))
    if not query_match or quality.unit == "percent":
        return {}
    table_name = query_match[1].rpartition(".")[2].strip('"`').lower()
    if table_name.lstrip("$") not in ("{object}", "{table}", table.name.lower(), table.stored_name.lower()):
        return {}
    condition = re.sub(r"\$?\{(?:property|column)\}", lambda _: to_sql_identifier(path), query_match[2].strip())
    return {"sql": f"not ({condition})"}


def _get_non_null_values(values: Any) -> list[Any]:
    return [value for value in values if value is not None] if isinstance(values, list) else []
