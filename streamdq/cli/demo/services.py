"""In-memory Kafka and Redis servers, on loopback ports of this process."""

import ctypes
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from confluent_kafka import cimpl
from fakeredis import TcpFakeServer

from streamdq.core.errors import StreamdqError

_RD_KAFKA_PRODUCER = 0
_BROKER_ID = 1


@contextmanager
def start_embedded_kafka(partitions_by_topic: Mapping[str, int]) -> Iterator[str]:
    """Yield the address of librdkafka's mock cluster.

    It is created through the C API in rdkafka_mock.h. The cluster that `test.mock.num.brokers` starts has no
    controller, so admin calls time out, and it delays a group's first rebalance by three seconds.
    """
    with ExitStack() as stack:
        settings = _call_librdkafka("conf_new", return_type=c_void_p)
        _call_librdkafka("conf_set", settings, b"log_level", b"2", None, c_size_t(0))
        client_handle = _call_librdkafka("new", _RD_KAFKA_PRODUCER, settings, None, c_size_t(0), return_type=c_void_p)
        stack.callback(_call_librdkafka, "destroy", client_handle)
        cluster = _call_librdkafka("mock_cluster_new", client_handle, 1, return_type=c_void_p)
        stack.callback(_call_librdkafka, "mock_cluster_destroy", cluster)
        _call_librdkafka("mock_set_controller_id", cluster, _BROKER_ID)
        _call_librdkafka("mock_group_initial_rebalance_delay_ms", cluster, 0)
        for topic, partition_count in partitions_by_topic.items():
            _call_librdkafka("mock_topic_create", cluster, topic.encode(), partition_count, 1)
        yield _call_librdkafka("mock_cluster_bootstraps", cluster, return_type=c_char_p).decode()


@contextmanager
def start_embedded_redis() -> Iterator[str]:
    """Yield the URL of a fakeredis server."""
    with TcpFakeServer(("127.0.0.1", 0)) as server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="embedded Redis", daemon=True).start()
        try:
            yield f"redis://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def _call_librdkafka(function_name: str, *arguments: Any, return_type: Any = c_int) -> Any:
    """Call a function of the librdkafka that confluent-kafka is linked to."""
    try:
        function = ctypes.CDLL(cimpl.__file__)[f"rd_kafka_{function_name}"]
    except AttributeError:
        raise StreamdqError(f"the demo needs rd_kafka_{function_name}, which this build of librdkafka lacks") from None
    function.restype = return_type
    result = function(*arguments)
    if result is None:
        raise StreamdqError(f"the embedded Kafka did not start: rd_kafka_{function_name} failed")
    return c_void_p(result) if return_type is c_void_p else result  # ctypes passes a bare int as 32 bits
