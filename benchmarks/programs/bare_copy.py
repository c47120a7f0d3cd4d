"""The throughput upper bound: an exactly-once copy through confluent-kafka that decodes nothing."""

import gc
import json
import signal
import sys
import threading
import time

from confluent_kafka import Consumer, KafkaException, Producer

BATCH_SIZE = 1000
TRANSACTION_SECONDS = 0.25  # long, as each commit drains the producer's pipeline


def create_consumer(bootstrap_servers: str, group_id: str, settings: dict) -> Consumer:
    return Consumer(
        {
            "bootstrap.servers": bootstrap_servers,
            "group.id": group_id,
            "auto.offset.reset": "earliest",
            "isolation.level": "read_committed",
            "fetch.queue.backoff.ms": 5,  # the default of 1 s starves a fast consumer
            "queued.max.messages.kbytes": 16384,
            **settings,
        }
    )


def main(kafka: str, gate: str, source: str, clean: str, **_: str) -> None:
    stop_event = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop_event.set())
    gc.disable()
    consumer = create_consumer(kafka, gate, {"enable.auto.commit": False})
    producer = Producer(
        {
            "bootstrap.servers": kafka,
            "transactional.id": gate,
            "linger.ms": 20,
            "queue.buffering.max.messages": 0,  # no limit: the commit bounds the queue
            "delivery.report.only.error": True,
        }
    )
    producer.init_transactions()
    consumer.subscribe([source])
    produce = producer.produce
    while not stop_event.is_set():
        if not (batch := consumer.consume(BATCH_SIZE, 0.02)):
            continue
        producer.begin_transaction()
        deadline = time.monotonic() + TRANSACTION_SECONDS
        while batch:
            for message in batch:
                if message.error():
                    raise KafkaException(message.error())
                produce(
                    clean,
                    message.value(),
                    message.key(),
                    message.partition(),
                    timestamp=message.timestamp()[1],
                    headers=message.headers(),
                )
            should_continue = len(batch) == BATCH_SIZE and time.monotonic() < deadline
            batch = consumer.consume(BATCH_SIZE, 0.02) if should_continue else []
        offsets = consumer.position(consumer.assignment())
        producer.send_offsets_to_transaction(offsets, consumer.consumer_group_metadata())
        producer.commit_transaction()
    consumer.close()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
