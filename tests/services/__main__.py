"""Start Kafka and Redis, print their addresses as shell exports, and keep them until Ctrl-C."""

import signal
import sys

from tests.services import ServiceUnavailableError, run_kafka, run_redis


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print("Starting Kafka and Redis; the first run downloads Kafka.", file=sys.stderr)
    try:
        with run_redis() as redis, run_kafka() as kafka:
            print(f"export STREAMDQ_KAFKA={kafka.address}")
            print(f"export STREAMDQ_REDIS={redis.url}")
            print(f"export STREAMDQ_TEST_KAFKA={kafka.address}  # tests reuse this broker", flush=True)
            print("Ctrl-C stops both and deletes their data.", file=sys.stderr)
            signal.pause()
    except KeyboardInterrupt:
        pass
    except ServiceUnavailableError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
