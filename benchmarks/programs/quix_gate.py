"""The gate of rules/ad-impressions.yaml in Quix Streams, written for speed.

Values pass through as bytes. Quix keeps state by key, so uniqueness over the whole topic requires a repartition by id.
That costs a second round trip through Kafka, and the order of the records.
"""

import gc
import json
import sys
from datetime import timedelta

import msgspec
from plain_python_rules import UNIQUENESS_RULE, build_quarantine_headers, check_record
from quixstreams import Application, State, message_context
from quixstreams.models import Deserializer, Serializer

UNIQUENESS_WINDOW = timedelta(hours=1)


class EvaluatedRecord(msgspec.Struct, array_like=True, gc=False):
    value: bytes
    key: bytes | None
    origin: str
    id: str | None
    failed_rules: list[str]


class MsgpackSerializer(Serializer):
    def __call__(self, value, ctx, encode=msgspec.msgpack.Encoder().encode):  # noqa: B008 - built once, on purpose
        return encode(value)


class MsgpackDeserializer(Deserializer):
    def __call__(self, value, ctx, decode=msgspec.msgpack.Decoder(EvaluatedRecord).decode):  # noqa: B008
        return decode(value)


class RawValueSerializer(Serializer):
    def __call__(self, value, ctx):
        return value.value


def evaluate_record(value: bytes, key: bytes | None, timestamp: int, headers: list) -> EvaluatedRecord:
    context = message_context()
    origin = f"{context.topic}:{context.partition}:{context.offset}"
    return EvaluatedRecord(value, key, origin, *check_record(value, timestamp))


def claim_id(record: EvaluatedRecord, state: State) -> None:
    # State commits with the transaction, so a redelivered record never finds its own claim.
    if state.get_bytes("owner") is None:
        state.set_bytes("owner", record.origin.encode(), ttl=UNIQUENESS_WINDOW)
    else:
        record.failed_rules.append(UNIQUENESS_RULE)


def add_quarantine_headers(record: EvaluatedRecord, key: object, timestamp: int, headers: list | None) -> list | None:
    if not record.failed_rules:
        return headers
    return [*(headers or []), *build_quarantine_headers(record.failed_rules, record.origin, timestamp)]


def main(
    state_directory: str, kafka: str, gate: str, source: str, clean: str, quarantine: str, unique: bool, **_: str
) -> None:
    app = Application(
        kafka,
        consumer_group=gate,
        auto_offset_reset="earliest",
        processing_guarantee="exactly-once",
        commit_interval=1.0,
        consumer_poll_timeout=0.1,
        state_dir=state_directory,
        consumer_extra_config={"fetch.queue.backoff.ms": 5},
        producer_extra_config={"linger.ms": 100},
    )
    output_topics = [app.topic(name, value_serializer=RawValueSerializer()) for name in (clean, quarantine)]

    def route_records(stream) -> None:
        stream.set_headers(add_quarantine_headers).to_topic(
            lambda record, *_: output_topics[bool(record.failed_rules)],
            key=lambda record: record.key,
        )

    source_stream = app.dataframe(app.topic(source, value_deserializer="bytes"))
    evaluated_stream = source_stream.apply(evaluate_record, metadata=True)
    if unique:
        route_records(evaluated_stream.filter(lambda record: record.failed_rules))
        stream_by_id = evaluated_stream.filter(lambda record: not record.failed_rules).group_by(
            lambda record: record.id.encode(),
            name="id",
            key_serializer="bytes",
            key_deserializer="bytes",
            value_serializer=MsgpackSerializer(),
            value_deserializer=MsgpackDeserializer(),
        )
        evaluated_stream = stream_by_id.update(claim_id, stateful=True)
    route_records(evaluated_stream)
    gc.disable()
    app.run()


if __name__ == "__main__":
    main(sys.argv[2], **json.loads(sys.argv[1]))
