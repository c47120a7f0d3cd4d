"""Checks that the broker grants the ACLs that a worker needs for a gate."""

import logging
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import islice
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException, Producer, TopicCollection
from confluent_kafka.admin import NewTopic

from streamdq.cli.doctor.findings import Finding
from streamdq.config.topology import Topology
from streamdq.infra.backoff import iter_backoff_seconds
from streamdq.infra.kafka.cluster import TIMEOUT_SECONDS, Cluster
from streamdq.infra.topics.checkpoints import REQUEST_CHECKPOINTS
from streamdq.infra.topics.deployment import list_internal_topics
from streamdq.infra.topics.epochs import get_epochs_topic
from streamdq.infra.topics.runs import RUNS
from streamdq.infra.topics.time_index import get_time_index_topic
from streamdq.sinks.kafka import Kafka

_INTERNAL_PREFIX = "streamdq."  # of every internal topic, group and transactional id
_INVALID_TRANSACTION_TIMEOUT_MS = 2_000_000_000  # 23 days
_COORDINATOR_ERROR_CODES = (
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.NOT_COORDINATOR,
)


class _AclRequirement(NamedTuple):
    resource_type: str  # the option name in kafka-acls.sh
    name: str
    operations: list[str]
    is_internal: bool = False
    is_auto_created: bool = False  # by the worker, if it is missing


def check_permissions(cluster: Cluster, topology: Topology) -> Iterator[Finding]:
    missing_operations: dict[str, dict[str, None]] = {}  # by resource, as an ordered set
    missing_topics = []
    for requirement in _iter_acl_requirements(topology):
        denied_operations, exists = _find_denied_operations(cluster, requirement)
        if denied_operations:
            pattern = f"{_INTERNAL_PREFIX}*" if requirement.is_internal else requirement.name
            resource = f"{requirement.resource_type} {pattern}"
            missing_operations.setdefault(resource, {}).update(dict.fromkeys(denied_operations))
        elif not exists:
            missing_topics.append(requirement.name)
    properties = cluster.properties
    user = properties.get("sasl.username", "NAME")
    for resource, operations in missing_operations.items():
        flags = [f"--allow-principal User:{user}", *(f"--operation {operation}" for operation in operations)]
        flags.append(f"--{resource}".replace("*", " --resource-pattern-type prefixed"))
        message = f"This user lacks {', '.join(operations)} on the {resource}."
        yield Finding("problem", "permissions", message, f"kafka-acls.sh --add {' '.join(flags)}")
    if not missing_operations:
        yield Finding("ok", "permissions", "Kafka grants all permissions that a worker needs.")
    if missing_topics and properties.get("security.protocol", "plaintext").lower() != "plaintext":
        message = f"Read and Write cannot be checked until these topics exist: {', '.join(missing_topics)}."
        yield Finding("skipped", "permissions", message)


def _iter_acl_requirements(topology: Topology) -> Iterator[_AclRequirement]:
    settings = topology.settings
    if settings.source:
        yield _AclRequirement("topic", settings.source, ["Read", "DescribeConfigs"] if settings.clean else ["Read"])
    if settings.clean and settings.quarantine:
        for_rebuild = ["Read"] if topology.rules.unique_rules else []
        yield _AclRequirement("topic", settings.clean, [*for_rebuild, "Write", "DescribeConfigs"], is_auto_created=True)
        yield _AclRequirement("topic", settings.quarantine, ["Read", "Write", "DescribeConfigs"], is_auto_created=True)
    for _, reference in topology.rules.reference_rules:
        yield _AclRequirement("topic", reference.topic, ["Read", "DescribeConfigs"])
    for sink in topology.sinks.values():
        if isinstance(sink, Kafka):
            yield _AclRequirement("topic", sink.topic, ["Write"], is_auto_created=True)
    if validation_topics := settings.validation:
        for name in (validation_topics.requests, validation_topics.responses):
            yield _AclRequirement("topic", name, ["Read", "Write", "DescribeConfigs"], is_auto_created=True)
        yield _AclRequirement("group", validation_topics.group, ["Read"], is_internal=True)
    for check in topology.scheduled.values():
        if check.settings.source_type == "kafka":
            name = check.settings.source.get_secret_value().removeprefix("kafka:")
            yield _AclRequirement("topic", name, ["Read", "DescribeConfigs"] if check.settings.gapless else ["Read"])
    if topology.lineage and topology.lineage.topic:
        yield _AclRequirement("topic", topology.lineage.topic, ["Write"], is_auto_created=True)
    internal_topics = list_internal_topics(settings.gate, settings.is_observe_only)
    if settings.clean and topology.rules.unique_rules:
        internal_topics += [get_epochs_topic(settings.gate), get_time_index_topic(settings.gate)]
    if topology.scheduled:
        internal_topics.append(RUNS)
    if settings.validation:
        internal_topics.append(REQUEST_CHECKPOINTS)
    for topic in internal_topics:
        yield _AclRequirement("topic", topic.name, ["Read", "Write"], is_internal=True, is_auto_created=True)
    for group in (settings.group, settings.monitors_group):
        yield _AclRequirement("group", group, ["Read"], is_internal=True)
    yield _AclRequirement("group", f"{_INTERNAL_PREFIX}reader", ["Describe"], is_internal=True)
    if settings.delivery == "exactly-once":
        # Use a random id: initializing a worker's id would fence that worker.
        yield _AclRequirement("transactional-id", f"{settings.group}.{uuid.uuid4().hex}", ["Write"], is_internal=True)


def _find_denied_operations(cluster: Cluster, requirement: _AclRequirement) -> tuple[list[str], bool]:
    """Return the operations that the broker denies, and False if the resource is known not to exist."""
    name, operations = requirement.name, requirement.operations
    if requirement.resource_type == "transactional-id":
        return [] if _can_use_transactional_id(cluster, name) else operations, True
    options: dict[str, Any] = {"include_authorized_operations": True, "request_timeout": TIMEOUT_SECONDS}
    with cluster.use_admin_client() as admin:
        if requirement.resource_type == "group":
            for delay_seconds in islice(iter_backoff_seconds(), 10):  # a new cluster must first start a coordinator
                future = admin.describe_consumer_groups([name], **options)[name]
                if not _has_error_code(future, *_COORDINATOR_ERROR_CODES):
                    break
                time.sleep(delay_seconds)
        else:
            future = admin.describe_topics(TopicCollection([name]), **options)[name]
        if _has_error_code(future, KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.GROUP_AUTHORIZATION_FAILED):
            # The broker does not reveal whether the resource exists, so Create may be needed too.
            return [*operations, "Create"] if requirement.is_auto_created else operations, True
        if _has_error_code(future, KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError.GROUP_ID_NOT_FOUND):
            if not requirement.is_auto_created:
                return [], False
            future = admin.create_topics([NewTopic(name, 1)], validate_only=True, request_timeout=TIMEOUT_SECONDS)[name]
            return ["Create"] if _has_error_code(future, KafkaError.TOPIC_AUTHORIZATION_FAILED) else [], False
        if (granted_operations := future.result().authorized_operations) is None:  # the broker does not report them
            return [], True
    granted_names = {operation.name.replace("_", "") for operation in granted_operations}
    return [operation for operation in operations if operation.upper() not in granted_names], True


def _has_error_code(future: Future[Any], *codes: int) -> bool:
    error = future.exception()
    return isinstance(error, KafkaException) and error.args[0].code() in codes


def _can_use_transactional_id(cluster: Cluster, transactional_id: str) -> bool:
    """The broker checks the ACL, then rejects the invalid timeout, so `transactional_id` is never registered."""
    config_overrides = {"transactional.id": transactional_id, "transaction.timeout.ms": _INVALID_TRANSACTION_TIMEOUT_MS}
    logger_config = {"logger": logging.getLogger(__name__)}  # silences the client, since it is never polled
    with cluster.translate_errors():
        try:
            cluster.create_client(Producer, logger_config, config_overrides).init_transactions(4 * TIMEOUT_SECONDS)
        except KafkaException as error:
            if error.args[0].code() == KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED:
                return False
            if error.args[0].code() != KafkaError.INVALID_TRANSACTION_TIMEOUT:
                raise
    return True
