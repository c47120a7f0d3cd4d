"""The throughput upper bound for a gate that only observes: reads each record's value, and commits."""

import gc
import json
import signal
import sys
import threading

from bare_copy import BATCH_SIZE, create_consumer


def main(kafka: str, gate: str, source: str, **_: str) -> None:
    stop_event = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop_event.set())
    gc.disable()
    consumer = create_consumer(
        kafka, f"streamdq.{gate}:observe", {"enable.auto.commit": True, "auto.commit.interval.ms": 50}
    )
    consumer.subscribe([source])
    while not stop_event.is_set():
        for message in consumer.consume(BATCH_SIZE, 0.02):
            if message.error() is None:
                message.value()
    consumer.close()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
