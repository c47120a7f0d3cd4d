"""Builds OpenLineage events and facets."""

from datetime import datetime
from importlib.metadata import version
from urllib.parse import quote

from openlineage.client import event_v2 as ol
from openlineage.client.facet_v2 import (
    data_quality_assertions_dataset,
    data_quality_metrics_input_dataset,
    error_message_run,
    job_type_job,
    output_statistics_output_dataset,
    ownership_dataset,
    ownership_job,
    parent_run,
    schema_dataset,
    source_code_location_job,
    tags_run,
)
from openlineage.client.generated.base import DatasetFacet, InputDatasetFacet, JobFacet, RunFacet
from openlineage.client.uuid import generate_new_uuid

from streamdq.core.parent_run_id import parse_parent_run_id
from streamdq.core.rules.values import Required
from streamdq.core.ruleset import Rule
from streamdq.sinks.lineage.model import Job, RunCounts, RunState
from streamdq.sinks.lineage.settings import Catalogue

PRODUCER = f"pkg:generic/streamdq@{version('streamdq')}"
Assertion = data_quality_assertions_dataset.Assertion


class EventBuilder:
    """Builds the events of one run. Each describes the whole job, in case the catalogue misses another."""

    def __init__(self, job: Job, catalogue: Catalogue) -> None:
        self._job, self._catalogue, self._run_id = job, catalogue, str(generate_new_uuid())
        self._rules_by_name = {rule.name: rule for rule in job.rules.rules}

    def build_event(
        self, state: RunState, event_time: datetime, counts: RunCounts | None, error: str | None
    ) -> ol.RunEvent:
        job = self._job
        reported_counts = counts
        if counts and state == "FAIL" and not counts.rule_counts.record_count:
            reported_counts = None  # a failure before the first record must not be reported as an empty dataset
        quality_facets = self._build_quality_facets(reported_counts) if reported_counts else {}
        return ol.RunEvent(
            eventType=ol.RunState[state],
            eventTime=event_time.isoformat(),
            producer=PRODUCER,
            run=ol.Run(self._run_id, self._build_run_facets(counts, error)),
            job=ol.Job(self._catalogue.namespace, job.name, self._build_job_facets()),
            inputs=[ol.InputDataset(*job.source, quality_facets, facets=self._build_schema_facets())],
            outputs=[self._build_output_dataset(outcome, reported_counts) for outcome in job.outputs],
        )

    def _build_run_facets(self, counts: RunCounts | None, error: str | None) -> dict[str, RunFacet]:
        fingerprint = (counts and counts.fingerprint) or self._job.rules.fingerprint
        tag = tags_run.TagsRunFacetFields("streamdq.rules", fingerprint, "STREAMDQ")
        facets: dict[str, RunFacet] = {"tags": tags_run.TagsRunFacet([tag], producer=PRODUCER)}
        if error:
            facets["errorMessage"] = error_message_run.ErrorMessageRunFacet(error, "python", producer=PRODUCER)
        if self._job.parent.run:
            namespace, name, run_id = parse_parent_run_id(self._job.parent.run)
            parent_facet = parent_run.ParentRunFacet(
                parent_run.Run(run_id), parent_run.Job(namespace, name), producer=PRODUCER
            )
            if self._job.parent.root:
                namespace, name, run_id = parse_parent_run_id(self._job.parent.root)
                parent_facet.root = parent_run.Root(parent_run.RootRun(run_id), parent_run.RootJob(namespace, name))
            facets["parent"] = parent_facet
        return facets

    def _build_job_facets(self) -> dict[str, JobFacet]:
        job, catalogue = self._job, self._catalogue
        job_type = job_type_job.JobTypeJobFacet("BATCH", "STREAMDQ", job.job_type, producer=PRODUCER)
        if job.job_type == "GATE":
            job_type.processingType = "STREAMING"
            interval_seconds = catalogue.every // 1000
            job_type.emissionPattern = job_type_job.EmissionPattern("PERIODIC", "COMPLETE_SNAPSHOT", interval_seconds)
        path = job.definition_path.absolute()
        location = source_code_location_job.SourceCodeLocationJobFacet(
            "file", f"file://localhost{quote(str(path))}", path=str(path), producer=PRODUCER
        )
        if catalogue.repository:
            location.type = "git"
            location.repoUrl = catalogue.repository
            location.path = f"{path.parent.name}/{path.name}"
            location.url = f"{catalogue.repository.rstrip('/')}/{quote(location.path)}"
        location.version = catalogue.revision or None
        facets: dict[str, JobFacet] = {"jobType": job_type, "sourceCodeLocation": location}
        if job.owner:
            facets["ownership"] = ownership_job.OwnershipJobFacet([ownership_job.Owner(job.owner)], producer=PRODUCER)
        return facets

    def _build_schema_facets(self) -> dict[str, DatasetFacet]:
        columns = [column for column in self._job.rules.fields.values() if not column.path.is_envelope]
        fields = [schema_dataset.SchemaDatasetFacetFields(column.path.text, column.type.name) for column in columns]
        return {"schema": schema_dataset.SchemaDatasetFacet(fields, producer=PRODUCER)} if fields else {}

    def _build_output_dataset(self, outcome: str, counts: RunCounts | None) -> ol.OutputDataset:
        output = ol.OutputDataset(*self._job.outputs[outcome])
        output.facets = self._build_schema_facets()
        if self._job.owner:  # the owner applies to the job's outputs, not to its source
            owners = [ownership_dataset.Owner(self._job.owner)]
            output.facets["ownership"] = ownership_dataset.OwnershipDatasetFacet(owners, producer=PRODUCER)
        if counts:
            statistics_facet_class = output_statistics_output_dataset.OutputStatisticsOutputDatasetFacet
            row_count = counts.rule_counts.outcome_counts[outcome]
            output.outputFacets = {"outputStatistics": statistics_facet_class(row_count, producer=PRODUCER)}
        return output

    def _build_quality_facets(self, counts: RunCounts) -> dict[str, InputDatasetFacet]:
        metrics = data_quality_metrics_input_dataset
        column_metrics, assertions = {}, []
        for name, checked_count, failed_count in counts.rule_counts.iter_rules():
            if checked_count:  # a rule that checked no record has neither passed nor failed
                rule = self._rules_by_name.get(name)
                assertions.append(_build_assertion(name, rule, checked_count, failed_count))
                if rule and _is_null_count_rule(rule):
                    column_metrics[rule.columns[0].path.text] = metrics.ColumnMetrics(nullCount=failed_count)
        for name, passed in counts.monitor_results.items():
            assertions.append(Assertion(name, passed, name=name, severity="error"))
        row_count = counts.rule_counts.record_count
        metrics_facet = metrics.DataQualityMetricsInputDatasetFacet(column_metrics, row_count, producer=PRODUCER)
        facets: dict[str, InputDatasetFacet] = {"dataQualityMetrics": metrics_facet}
        if assertions:
            assertions_facet_class = data_quality_assertions_dataset.DataQualityAssertionsDatasetFacet
            facets["dataQualityAssertions"] = assertions_facet_class(assertions, producer=PRODUCER)
        return facets


def _build_assertion(name: str, rule: Rule | None, checked_count: int, failed_count: int) -> Assertion:
    columns = rule.keywords[-1].columns if rule else ()
    return Assertion(
        name,
        success=not failed_count,
        column=columns[0].path.text if len(columns) == 1 else None,
        severity="warn" if rule and not rule.blocking else "error",
        name=name,
        expected="0",
        actual=str(failed_count),
        params={"checked": checked_count, "failed": failed_count},
    )


def _is_null_count_rule(rule: Rule) -> bool:
    """Return whether the failure count of `rule` equals the null count of its column."""
    is_required_only = len(rule.keywords) == 1 and isinstance(rule.keywords[0], Required)
    covers_all_records = rule.sample_rate == 1 and rule.when is None and rule.case is None
    return is_required_only and covers_all_records and not rule.columns[0].path.list_path
