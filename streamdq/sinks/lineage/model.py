"""Jobs and their counts, independent of the OpenLineage library. Nothing here contains a record's value."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Self

from streamdq.core.parent_run_id import parse_parent_run_id
from streamdq.core.rule_counts import RuleCounts
from streamdq.core.ruleset import RuleSet

type RunState = Literal["START", "RUNNING", "COMPLETE", "ABORT", "FAIL"]


class Dataset(NamedTuple):
    namespace: str
    name: str


class ParentRun(NamedTuple):
    """An orchestrator's run and its root ancestor, each as NAMESPACE/JOB/RUN_ID."""

    run: str | None = None
    root: str | None = None

    @classmethod
    def from_environment(cls) -> Self:
        names = "OPENLINEAGE_PARENT_ID", "OPENLINEAGE_ROOT_PARENT_ID"
        variables = {name: os.environ.get(name) or None for name in names}
        for name, text in variables.items():
            if text:
                parse_parent_run_id(text, name)
        return cls(*variables.values())


@dataclass(frozen=True)
class Job:
    name: str
    job_type: Literal["GATE", "CHECK", "REPLAY"]
    rules: RuleSet
    source: Dataset
    outputs: Mapping[str, Dataset]  # by outcome: clean, quarantined
    definition_path: Path
    owner: str | None
    parent: ParentRun


@dataclass
class RunCounts:
    rule_counts: RuleCounts
    monitor_results: dict[str, bool] = field(default_factory=dict)  # whether each monitor of a scheduled check passed
    fingerprint: str | None = None  # set if the rules were reloaded for this run
