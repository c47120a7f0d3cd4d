import pytest

from streamdq.config.rules import load_rules
from streamdq.core.errors import StreamdqError

FIELDS = """\
fields:
  price: {type: number, min: 0}
  name: {type: string}
  salary: {type: number, sensitive: true}
  properties.time: {type: timestamp}
monitors:
"""


def load_monitor(tmp_path, settings):
    path = tmp_path / "rules.yaml"
    path.write_text(f"{FIELDS}  m: {{{settings}}}\n")
    return load_rules(path).monitors[0]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("measure: count, window: 1m", "needs a condition"),
        ("measure: cuont, window: 1m, min: 1", "count"),
        ("measure: count, window: 60, min: 1", "duration with a unit"),
        ("measure: count, window: 3d, min: 1", "from 1s to 48h"),
        ("measure: count, window: 1m, min: 5, max: 1", "is below min"),
        ("measure: count, window: 1m, min: .nan", "must be a number"),
        ("measure: count, window: 1m, min: 1, field: price", "takes no field"),
        ("measure: count, window: 1m, min: 1, groups: [a]", "needs 'by'"),
        ("measure: count, window: 1m, min: 1, by: salary", "sensitive"),
        ("measure: count, window: 1m, min: 1, on_break: pause", "when no records arrive"),
        ("measure: count, window: 1m, change: {against: day}", "needs max"),
        ("measure: count, window: 1m, change: {max: lots%}", "such as 20%"),
        ("measure: mean, window: 1m, min: 1", "needs a field"),
        ("measure: mean, window: 1m, min: 1, field: name", "needs numbers"),
        ("measure: mean, window: 1m, min: 1, field: prices", "did you mean 'price'"),
        ("measure: max, window: 1m, min: 1, field: salary", "sensitive"),
        ("measure: max, window: 1m, min: 1, field: 'bids[].cpm'", "list"),
        ("measure: p99, window: 1m, max: 1s, field: $delay", "event_time"),
        ("measure: fail_rate, window: 1m, max: 5", "fraction"),
        ("measure: fail_rate, window: 1m, max: 5%, rule: price.mni", "price.min"),
    ],
)
def test_an_invalid_monitor_is_reported_with_its_file_and_line(tmp_path, settings, cause):
    with pytest.raises(StreamdqError, match=r"rules\.yaml:7: monitors\.m") as exc_info:
        load_monitor(tmp_path, settings)
    assert cause in str(exc_info.value)


def test_an_undeclared_sibling_of_a_declared_field_is_accepted(tmp_path):
    monitor = load_monitor(tmp_path, "measure: count, window: 1m, min: 1, by: properties.net")
    assert monitor.group_column.path.text == "properties.net"


@pytest.mark.parametrize(
    ("window", "interval_seconds", "slice_seconds"), [("1s", 1, 1), ("5m", 30, 30), ("48h", 60, 2880)]
)
def test_the_interval_and_slice_default_from_the_window(tmp_path, window, interval_seconds, slice_seconds):
    monitor = load_monitor(tmp_path, f"measure: count, min: 1, window: {window}")
    assert (monitor.interval_ms, monitor.slice_ms) == (interval_seconds * 1000, slice_seconds * 1000)


def test_a_new_threshold_keeps_the_stored_windows_and_a_new_window_does_not(tmp_path):
    variants = ("window: 1m, min: 1", "window: 1m, min: 2", "window: 2m, min: 1")
    first, stricter, longer = (load_monitor(tmp_path, f"measure: count, {variant}").signature for variant in variants)
    assert first == stricter != longer
