"""The clean topic's limits apply to a record as it is written."""

from streamdq.infra.kafka.cluster import Topic
from streamdq.infra.kafka.outputs import OutputTopic
from streamdq.infra.kafka.router import Router
from streamdq.infra.kafka.topic_config import TopicConfig
from tests.core.helpers import NOW_MS, extract_messages
from tests.core.transform.support import evaluate_records


def get_delivery_failures(rules, records, waived_rules=()):
    topic = Topic("clean", "id", 1, 1)
    output = OutputTopic(topic, TopicConfig({"max.message.bytes": "1000000", "cleanup.policy": "delete"}), 200)
    count = len(records)
    verdicts = evaluate_records(
        rules, records, keys=[None] * count, headers=[None] * count, timestamps=[NOW_MS] * count
    )
    verdicts.waive_rules(waived_rules)
    Router("gate", topic, output, output).check_deliverable(verdicts, NOW_MS)
    return [messages.get("deliver") for messages in extract_messages(verdicts)]


def test_the_size_limit_applies_to_the_changed_record_and_its_header():
    rules = "{transform: ['a = lower(a)'], fields: {a: {type: string}, b: {mask: remove}}}"
    failures = get_delivery_failures(rules, [{"a": "x" * 170}, {"a": "X" * 170}, {"b": "x" * 300}])
    assert failures == [None, "at 214 bytes, it is too large for clean", None]


def test_an_undecodable_record_is_never_delivered_unmasked():
    failures = get_delivery_failures("fields: {ip: {mask: remove}}", [b'{"ip":"x"', b"{}"], ["decode"])
    assert failures == ["it does not decode, so it cannot be masked", None]
