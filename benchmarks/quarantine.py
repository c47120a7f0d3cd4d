"""Each command that reads a gate's topics, on a quarantine and on one ten times as large.

python -m benchmarks.quarantine
"""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import click

from benchmarks import report
from benchmarks.command import CommandResult, run_python
from benchmarks.workload import PARTITION_COUNT, RULES_PATH, generate_impressions
from tests.harness import Gate, TestEnvironment, run_environment
from tests.services import ServiceUnavailableError, run_kafka

SCALE_FACTOR = 10
# The standard rules, and one more that every record fails. Once it is removed, replay releases all but the invalid 4%.
_FIELDS_HEADER = "\nfields:\n"
REJECT_ALL_RULES = RULES_PATH.read_text().replace(_FIELDS_HEADER, f"{_FIELDS_HEADER}  consent: {{required: true}}\n")


@dataclass(frozen=True)
class QuarantineScenario:
    """Two gates that have quarantined the same records, since a record can be resolved only once."""

    environment: TestEnvironment
    replay_gate: Gate
    discard_gate: Gate
    record_count: int
    invalid_count: int  # records that fail the standard rules too

    def run(self, gate: Gate, command: str, *options: str | Path, **expected: object) -> CommandResult:
        variables = {
            "STREAMDQ_KAFKA": self.environment.broker.address,
            "STREAMDQ_REDIS": self.environment.redis_server.url,
        }
        arguments = [*command.split(), gate.topology_path, *options, "--json"]
        run = run_python("-m", "streamdq", *arguments, environment=variables)
        if (actual := {name: run.json_output[name] for name in expected}) != expected:
            raise click.ClickException(f"{command} gave {actual}, not {expected}")
        return run


@click.command()
@click.option("--records", default=30_000, show_default=True, type=click.IntRange(100), help="The smaller size.")
def main(records: int) -> None:
    """Time each command, start-up included, and verify its counts."""
    try:
        with (
            run_kafka() as kafka,
            tempfile.TemporaryDirectory() as temporary_directory,
            run_environment(kafka.address, Path(temporary_directory)) as environment,
        ):
            click.echo(f"{report.describe_machine()}\n")
            large_count = SCALE_FACTOR * records
            scenarios = create_scenarios(environment, records, large_count)
            click.echo(f"| Command | {records:,} open, s | {large_count:,} open, s | Ratio | Peak MB |")
            click.echo("|---|--:|--:|--:|--:|")
            for (name, small_run), (_, large_run) in zip(*map(run_commands, scenarios), strict=True):
                ratio = large_run.seconds / small_run.seconds
                timing_cells = f"{small_run.seconds:.1f} | {large_run.seconds:.1f} | {ratio:.1f}"
                click.echo(f"| `{name}` | {timing_cells} | {small_run.peak_mb:.0f}; {large_run.peak_mb:.0f} |")
    except ServiceUnavailableError as error:
        raise click.ClickException(str(error)) from None


def run_commands(scenario: QuarantineScenario) -> Iterator[tuple[str, CommandResult]]:
    """Run the commands in incident order: inspect, fix the rules, replay and audit."""
    run, gate = scenario.run, scenario.replay_gate
    record_count, invalid_count = scenario.record_count, scenario.invalid_count
    yield "doctor", run(gate, "doctor", problems=0)
    yield "quarantine summary", run(gate, "quarantine summary", open=record_count)
    yield "quarantine summary --by publisher", run(gate, "quarantine summary", "--by", "publisher", open=record_count)
    yield "quarantine show", run(gate, "quarantine show")
    yield "quarantine show, matching none", run(gate, "quarantine show", "--where", "publisher = '?'", records=[])
    yield "quarantine export", run(gate, "quarantine export", "-o", os.devnull, records=record_count)
    discard_options = "--all", "--reason", "benchmark"
    discard_run = run(scenario.discard_gate, "quarantine discard", *discard_options, discarded=record_count)
    yield "quarantine discard", discard_run
    gate.rules_path.write_text(RULES_PATH.read_text())
    expected_counts = {"released": record_count - invalid_count, "still_failing": invalid_count}
    yield "replay --dry-run", run(gate, "replay", "--dry-run", **expected_counts)
    yield "replay", run(gate, "replay", "--allow-different-rules", "--reason", "benchmark", **expected_counts)
    yield "audit", run(gate, "audit", ok=True, open=invalid_count)


def create_scenarios(environment: TestEnvironment, *record_counts: int) -> list[QuarantineScenario]:
    scenarios = []
    for record_count in record_counts:
        replay_gate = environment.create_gate(REJECT_ALL_RULES, partition_count=PARTITION_COUNT)
        discard_gate = environment.create_gate(REJECT_ALL_RULES, partition_count=0, source=replay_gate.source)
        invalid_count = _fill_topic(environment, replay_gate.source, record_count)
        scenarios.append(QuarantineScenario(environment, replay_gate, discard_gate, record_count, invalid_count))
    gates = [gate for scenario in scenarios for gate in (scenario.replay_gate, scenario.discard_gate)]
    worker = environment.start_worker(*gates)
    for gate in gates:
        gate.wait_until_drained()
    worker.stop()
    environment.workers.clear()  # or the environment would print its log
    return scenarios


def _fill_topic(environment: TestEnvironment, topic: str, record_count: int) -> int:
    """Return the number of records that fail the standard rules."""
    invalid_count = 0
    with closing(environment.broker.create_producer({"batch.size": 1_000_000, "compression.type": "lz4"})) as producer:
        for record in islice(generate_impressions(int(time.time() * 1000) - record_count // 10, 10_000), record_count):
            record.send(producer, topic)
            invalid_count += record.violated_rule is not None
        producer.flush()
    return invalid_count


if __name__ == "__main__":
    main()
