"""The cost of transforms, variants and stateful rules, each beside a gate without it: python -m benchmarks.features"""

from dataclasses import replace
from functools import partial

import click
import orjson

from benchmarks import report
from benchmarks.backlog import Backlog
from benchmarks.implementations import Implementation, build_streamdq_command
from benchmarks.rounds import run_benchmark_broker, run_rounds, runs_option
from benchmarks.topics import SOURCE_TOPIC, BenchmarkTopics
from benchmarks.workload import generate_impressions

_VARIANT_COUNT = 10
_CASE_FIELDS = {
    "label": {"type": "string", "required": True, "max_length": 40},
    "amount": {"type": "integer", "required": True, "min": 0},
}
_DIRTY_FIELDS, _REPAIRED_FIELDS = b'"region":"emea","tier":" gold"', b'"region":"EMEA","tier":"gold"'
_TRANSFORMS = ["region = upper(region)", "tier = trim(tier)"]


def _encode_event(event: dict) -> bytes:
    """Add the fields of one of ten variants, the same under names that all share, and two that 10% have to repair."""
    case_index, is_dirty = event["campaign_id"] % _VARIANT_COUNT, event["creative_id"] % 10 == 0
    values = {"label": "banner", "amount": event["creative_id"]}
    event = event | {"kind": "event", "type": f"type_{case_index}", **values}
    event |= {f"{name}_{case_index}": value for name, value in values.items()}
    return b"{" + (_DIRTY_FIELDS if is_dirty else _REPAIRED_FIELDS) + b"," + orjson.dumps(event)[1:]


def _create_gate(name: str, **extra_rules: object) -> Implementation:
    return Implementation(name, partial(build_streamdq_command, extra_rules=extra_rules))


def _build_comparisons() -> dict[str, tuple[Implementation, Implementation]]:
    """Return each feature's gate, and the gate that it is compared with."""
    text_fields = {name: {"type": "string"} for name in ("region", "tier", "request_id")}
    baseline = _create_gate("baseline", fields=text_fields)
    ten_cases = {
        f"type_{index}": {"fields": {f"{name}_{index}": rules for name, rules in _CASE_FIELDS.items()}}
        for index in range(_VARIANT_COUNT)
    }
    one_variant = _create_gate("one-variant", variants={"by": "kind", "cases": {"event": {"fields": _CASE_FIELDS}}})
    reference = {"topic": SOURCE_TOPIC, "field": "request_id", "within": "1h", "wait": "30s"}
    count = {"fields": ["campaign_id"], "max_count": 100, "within": "1m"}
    transform = _create_gate("transform", fields=text_fields, transform=_TRANSFORMS)
    gates = [
        (replace(transform, replacement=(_DIRTY_FIELDS, _REPAIRED_FIELDS)), baseline),
        (_create_gate("max_count", fields=text_fields, checks={"not_a_bot": count}), baseline),
        (
            _create_gate("exists_in", fields=text_fields | {"request_id": {"type": "string", "exists_in": reference}}),
            baseline,
        ),
        (_create_gate("variants", variants={"by": "type", "cases": ten_cases}), one_variant),
    ]
    return {pair[0].name: pair for pair in gates}


@click.command()
@click.argument("feature_names", metavar="[FEATURE]...", nargs=-1, type=click.Choice(list(_build_comparisons())))
@click.option("--records", default=1_000_000, show_default=True, type=click.IntRange(1))
@runs_option
def main(feature_names: tuple[str, ...], records: int, runs: int) -> None:
    """Measure these features, or all, on the standard workload with more fields."""
    comparisons = {name: pair for name, pair in _build_comparisons().items() if name in (feature_names or [name])}
    gates = {gate.name: gate for pair in comparisons.values() for gate in pair}
    with run_benchmark_broker() as kafka:
        backlog = Backlog(BenchmarkTopics(kafka.address), records, partial(generate_impressions, encode=_encode_event))
        backlog.warm_up_broker()
        results = run_rounds("features", list(gates.values()), runs, backlog.run)
    rates = {name: [run.records_per_second for run in gate_runs] for name, gate_runs in results.items()}
    # `exists_in` may index the other topic before the first output, which `rates` excludes.
    total_rates = {name: [records / run.total_seconds for run in gate_runs] for name, gate_runs in results.items()}
    rows = [["", "Records/s", "Compared with", "Its records/s", "Ratio", "Ratio, with startup"]]
    for name, (_, baseline) in comparisons.items():
        rate, baseline_rate = (report.format_range(rates[key], ",.0f") for key in (name, baseline.name))
        ratios = [report.format_ratios(values[name], values[baseline.name]) for values in (rates, total_rates)]
        rows.append([name, rate, baseline.name, baseline_rate, *ratios])
    click.echo(f"\nExactly-once, outputs verified\n{report.describe_machine()}\n\n{report.format_markdown_table(rows)}")


if __name__ == "__main__":
    main()
