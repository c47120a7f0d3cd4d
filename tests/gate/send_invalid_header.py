"""Send three records, the second with a header name that is not UTF-8. Arguments: BOOTSTRAP_SERVERS TOPIC.

confluent-kafka cannot write such a name, and aiokafka can only if it is imported without its C extensions.
"""

import asyncio
import os
import sys
from typing import override


class InvalidUtf8String(str):
    @override
    def encode(self, *_):
        return b"\xff\xfe"


async def send_records(bootstrap_servers, topic):
    from aiokafka import AIOKafkaProducer

    async with AIOKafkaProducer(bootstrap_servers=bootstrap_servers, linger_ms=50) as producer:
        for header_name in ("before", InvalidUtf8String("xx"), "after"):
            await producer.send(topic, b"{}", b"invalid header", partition=0, headers=[(header_name, b"1")])


if __name__ == "__main__":
    os.environ["AIOKAFKA_NO_EXTENSIONS"] = "1"
    asyncio.run(send_records(*sys.argv[1:]))
