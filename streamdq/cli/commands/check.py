import os
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamdq.cli.options import add_connection_options, json_option, parse_ratio_option
from streamdq.cli.progress import show_progress_bar
from streamdq.cli.source_options import add_source_options, load_rules_or_topology
from streamdq.infra.connections import Connections

if TYPE_CHECKING:
    from streamdq.core.engine import Engine
    from streamdq.core.rule_counts import RuleCounts
    from streamdq.core.ruleset import RuleSet
    from streamdq.infra.worker_process import WorkerProcess
    from streamdq.sinks.lineage.run import LineageRun
    from streamdq.sources import Source, SourceOptions

_MIN_PARALLEL_INPUT_BYTES = 20_000_000  # below this, a second process saves too little to justify its memory
_WORKER_MODULES = ["streamdq.sources", "streamdq.config.rules", "streamdq.analysis.check.parallel"]


@click.command()
@click.argument("rules", type=Path)
@click.argument("source")
@click.option("--clean", type=Path, metavar="FILE", help="Write the clean records to this file.")
@click.option("--failing", type=Path, metavar="FILE", help="Write the failing records and violations to this file.")
@click.option("--unmask", is_flag=True, help="Do not mask sensitive values in the records that --failing writes.")
@click.option("--max-fail-rate", type=parse_ratio_option, metavar="RATIO", help="Accept this failure rate, such as 1%.")
@click.option("--allow-empty", is_flag=True, help="Accept a source that has no records, or no files.")
@click.option("--junit", type=Path, metavar="FILE", help="Also report as JUnit XML, with a test for each rule.")
@click.option(
    "--processes",
    type=click.IntRange(1, 64),
    metavar="N",
    help="Evaluate in this many processes. [default: 2 from 20 MB, else 1]",
)
@click.option(
    "--lineage",
    type=Path,
    metavar="FILE",
    envvar="STREAMDQ_LINEAGE",
    help="Send OpenLineage events with the settings in this file. [env: STREAMDQ_LINEAGE]",
)
@json_option
@add_source_options
@add_connection_options
def check(
    rules: Path,
    source: str,
    clean: Path | None,
    failing: Path | None,
    unmask: bool,
    max_fail_rate: float | None,
    allow_empty: bool,
    junit: Path | None,
    processes: int | None,
    lineage: Path | None,
    as_json: bool,
    source_options: SourceOptions,
    connections: Connections,
) -> int:
    """Evaluate rules on a file or a range of a topic, as the gate would.

    RULES is a rule file or a topology file. SOURCE is a file (JSON Lines, JSON, CSV, TSV, Parquet or Avro, gzipped or
    not), a quoted glob, - for standard input, kafka:TOPIC or sql:URL.

    Exit status: 1 if any record would be quarantined or, with --max-fail-rate, if the failure rate exceeds it. A
    source without records fails too.
    """
    # Workers start first, so that they import their modules while this process imports its own.
    workers = _start_workers(processes, Path(source).stat().st_size) if os.path.isfile(source) else []  # noqa: PTH113

    from streamdq.analysis.check.atomic_write import open_atomic, validate_output_paths
    from streamdq.analysis.check.junit import render_junit_xml
    from streamdq.analysis.check.record_files import RecordWriter
    from streamdq.analysis.check.report import EMPTY_SOURCE_MESSAGE, Report
    from streamdq.cli import output
    from streamdq.cli.views.check import print_report
    from streamdq.core.unmatched_fields import UnmatchedFieldFinder

    name, rule_set, source_options = _load_rules_without_monitors(rules, source_options, connections)
    if clean:
        rule_set.require_mask_key()
    report = Report(rule_set, max_fail_rate or 0, allow_empty=allow_empty)
    with ExitStack() as stack:
        if lineage:
            outputs = {"clean": clean, "quarantined": failing}
            run = _create_lineage_run(lineage, name, rule_set, source, outputs, connections, report.counts)
            stack.enter_context(run)
        record_source = _open_source(source, source_options, connections, allow_empty=allow_empty)
        record_source.needs_whole_records = bool(clean or failing)
        input_paths = [rules, source_options.schema, *rule_set.files, *record_source.files]
        validate_output_paths([clean, failing, junit], input_paths)
        engine = _create_engine(
            rule_set, rules, record_source, connections, processes, workers, all_messages=bool(failing)
        )
        on_progress = stack.enter_context(show_progress_bar("Checking"))
        junit_file = stack.enter_context(open_atomic(junit)) if junit else None
        record_files = [
            stack.enter_context(RecordWriter.open(path, record_source, failing=is_failing, masking_rules=masking_rules))
            for path, is_failing, masking_rules in ((clean, False, None), (failing, True, None if unmask else rule_set))
            if path
        ]
        field_finder = UnmatchedFieldFinder(engine)
        for verdicts in engine.evaluate_and_deduplicate(record_source.batches(rule_set)):
            report.add_verdicts(verdicts)
            field_finder.add_verdicts(verdicts)
            for record_file in record_files:
                record_file.write_records(verdicts)
            on_progress(record_source.done, record_source.total)
            del verdicts  # otherwise two batches are decoded at a time
        report.unmatched_fields = field_finder.list_fields()
        if junit_file:
            junit_file.write(render_junit_xml(report, name))
    if as_json:
        output.print_json(report.to_json())
    else:
        print_report(report)
    if report.fails_as_empty:
        output.print_lines(f"Failed: {EMPTY_SOURCE_MESSAGE}", style="red", stderr=True)
    return 0 if report.passed else 1


def _open_source(source: str, options: SourceOptions, connections: Connections, *, allow_empty: bool) -> Source:
    from streamdq.sources import open_source
    from streamdq.sources.files import NoFilesError, get_content_suffix

    try:
        return open_source(source, options, connections)
    except NoFilesError as error:
        if not allow_empty:
            raise NoFilesError(f"{error}; use --allow-empty to accept that") from None
        from streamdq.sources.csv import CsvSource
        from streamdq.sources.json import JsonSource

        is_delimited = get_content_suffix(source) in (".csv", ".tsv")  # determines the format of the output files
        return (CsvSource if is_delimited else JsonSource)([], options, connections)


def _create_lineage_run(
    lineage_path: Path,
    name: str,
    rules: RuleSet,
    source: str,
    output_paths: dict[str, Path | None],
    connections: Connections,
    counts: RuleCounts,
) -> LineageRun:
    """Each event reports the current value of `counts`."""
    from streamdq.config.lineage import load_lineage
    from streamdq.sinks.lineage.datasets import build_file_dataset, build_source_dataset
    from streamdq.sinks.lineage.model import Job, ParentRun, RunCounts
    from streamdq.sinks.lineage.run import ReportedRun

    lineage_settings = load_lineage(lineage_path)
    outputs = {outcome: build_file_dataset(path) for outcome, path in output_paths.items() if path}
    dataset = build_source_dataset(source, lineage_settings, connections, None, name)
    definition_path = next(iter(rules.files), lineage_path)
    job = Job(f"{name}.check", "CHECK", rules, dataset, outputs, definition_path, None, ParentRun.from_environment())
    return ReportedRun(job, lineage_settings, connections, lambda: RunCounts(counts))


def _load_rules_without_monitors(
    path: Path, source_options: SourceOptions, connections: Connections
) -> tuple[str, RuleSet, SourceOptions]:
    name, rules, source_options = load_rules_or_topology(path, source_options, connections)
    # Monitors do not run in a check, so a table need not have their columns.
    return name, replace(rules, monitors=()), source_options


def _load_worker_rules(path: Path, connections: Connections) -> RuleSet:
    from streamdq.sources import SourceOptions

    return _load_rules_without_monitors(path, SourceOptions(), connections)[1]


def _start_workers(process_count: int | None, input_bytes: int) -> list[WorkerProcess]:
    """The workers run until the command ends."""
    from streamdq.infra.resources import count_usable_cpus

    default_count = min(2, count_usable_cpus()) if input_bytes >= _MIN_PARALLEL_INPUT_BYTES else 1
    if not (worker_count := (process_count or default_count) - 1):
        return []
    from streamdq.infra.worker_process import WorkerProcess

    context = click.get_current_context()
    return [context.with_resource(closing(WorkerProcess(_WORKER_MODULES))) for _ in range(worker_count)]


def _create_engine(
    rules: RuleSet,
    path: Path,
    source: Source,
    connections: Connections,
    process_count: int | None,
    started_workers: list[WorkerProcess],
    *,
    all_messages: bool,
) -> Engine:
    """With `all_messages`, worker processes format every violation message, not only those of the examples."""
    from streamdq.analysis.check.report import MAX_EXAMPLES_PER_RULE
    from streamdq.core.engine import Engine

    # Workers read ahead, but the writer of delimited rows needs the `header_row` of the file that it writes.
    can_read_ahead = not (source.is_delimited and source.needs_whole_records)
    # Each process loads the rules from `path`, and a pipe can be read only once.
    if (source.format.supports_multiprocessing or source.has_lazy_values) and can_read_ahead and path.is_file():
        input_bytes = (source.total or 0) if source.unit == "bytes" else 0
        if workers := started_workers or _start_workers(process_count, input_bytes):
            from streamdq.analysis.check.parallel import ParallelEngine

            max_messages = None if all_messages else MAX_EXAMPLES_PER_RULE
            load_rules = partial(_load_worker_rules, path, connections)
            return ParallelEngine(
                rules, source.format, load_rules, workers, max_messages, needs_output=source.needs_whole_records
            )
    for worker in started_workers:
        worker.close()
    return Engine(rules, source.format)
