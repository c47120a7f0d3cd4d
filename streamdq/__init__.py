"""A data-quality gate for Kafka."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streamdq.core.errors import ConfigError, StreamdqError, Unavailable

if TYPE_CHECKING:
    from streamdq.analysis.profile import Distribution, FieldProfile, Profile
    from streamdq.api import attach, profile_of
    from streamdq.config.rules import load_rules
    from streamdq.config.topology import load_topology
    from streamdq.core.batch import Batch
    from streamdq.core.formats.base import Format
    from streamdq.core.rules.base import Condition, Expression, Failures, Scope
    from streamdq.core.ruleset import RuleSet
    from streamdq.core.verdicts import Verdict, Violation
    from streamdq.formats.settings import FormatSettings
    from streamdq.infra.connections import Connections
    from streamdq.sinks.base import AlertRejected, Sink
    from streamdq.sources.base import Source
    from streamdq.sources.files import FileSource
    from streamdq.sources.memory import Judge, Record

__all__ = [
    "AlertRejected",
    "Batch",
    "Condition",
    "ConfigError",
    "Connections",
    "Distribution",
    "Expression",
    "Failures",
    "FieldProfile",
    "FileSource",
    "Format",
    "FormatSettings",
    "Judge",
    "Profile",
    "Record",
    "RuleSet",
    "Scope",
    "Sink",
    "Source",
    "StreamdqError",
    "Unavailable",
    "Verdict",
    "Violation",
    "attach",
    "load_rules",
    "load_topology",
    "profile_of",
]
_MODULE_BY_EXPORT = {
    **dict.fromkeys(("attach", "profile_of"), "streamdq.api"),
    **dict.fromkeys(("Judge", "Record"), "streamdq.sources.memory"),
    **dict.fromkeys(("Verdict", "Violation"), "streamdq.core.verdicts"),
    **dict.fromkeys(("Distribution", "FieldProfile", "Profile"), "streamdq.analysis.profile"),
    **dict.fromkeys(("Condition", "Expression", "Failures", "Scope"), "streamdq.core.rules.base"),
    **dict.fromkeys(("AlertRejected", "Sink"), "streamdq.sinks.base"),
    "Connections": "streamdq.infra.connections",
    "RuleSet": "streamdq.core.ruleset",
    "load_rules": "streamdq.config.rules",
    "load_topology": "streamdq.config.topology",
    "Batch": "streamdq.core.batch",
    "Format": "streamdq.core.formats.base",
    "FormatSettings": "streamdq.formats.settings",
    "Source": "streamdq.sources.base",
    "FileSource": "streamdq.sources.files",
}


def __getattr__(name: str) -> Any:
    """Import each export on first use, so that the command line starts without loading Polars."""
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module 'streamdq' has no attribute '{name}'")
    return getattr(import_module(_MODULE_BY_EXPORT[name]), name)
