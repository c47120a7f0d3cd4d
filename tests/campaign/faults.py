"""The fault types. Each is a context manager that injects a fault on entry and reverts it on exit."""

import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from signal import SIGCONT, SIGSTOP
from typing import NamedTuple

import psutil
import redis
from confluent_kafka import Consumer, KafkaError, KafkaException

from tests.campaign.impressions import POISON_PAYLOADS
from tests.campaign.load_generator import LoadGenerator
from tests.campaign.workload import RecordKind
from tests.harness import Broker, Gate, TestEnvironment, wait_until
from tests.services import Kafka
from tests.services.redis_failover import RedisFailover
from tests.services.registry import Registry


@dataclass
class CampaignContext:
    brokers: list[Kafka]
    redis: RedisFailover
    registry: Registry
    environment: TestEnvironment
    gate: Gate
    load_generator: LoadGenerator
    offset_consumer: Consumer  # fetches the gate's committed offsets, without joining its group


@contextmanager
def send_backfill(context, rng):
    """New ids and copies, stamped at least a day ago."""
    context.load_generator.send_burst(
        RecordKind.BACKFILL, max(context.load_generator.workload.record_count // 500, 300)
    )
    yield


@contextmanager
def send_future_timestamps(context, rng):
    """New ids and copies, stamped between 30 minutes and a century ahead."""
    context.load_generator.send_burst(RecordKind.FUTURE, 100)
    yield


@contextmanager
def send_poison_records(context, rng):
    context.load_generator.send_burst(RecordKind.POISON, len(POISON_PAYLOADS))
    yield


@contextmanager
def delay_bids(context, rng):
    """The topic that impressions refer to has an outage, after which it catches up."""
    context.load_generator.bid_sender.is_paused = True
    yield
    context.load_generator.bid_sender.is_paused = False


@contextmanager
def add_partition(context, rng):
    """Only the source grows. The gate must add the partition to its outputs."""
    partition_count = context.load_generator.partition_count + 1
    context.environment.broker.set_partition_count(context.gate.source, partition_count)
    wait_until(
        lambda: context.load_generator.refresh_partition_count() == partition_count, "the producer has the partition"
    )
    yield


@contextmanager
def stop_registry(context, rng):
    if rng.random() < 0.5:
        context.registry.status = 503
    else:
        context.registry.stop()
    context.load_generator.register_new_schema()
    workers = [worker for worker in context.environment.workers if worker.is_running()]
    wait_until(
        lambda: any(worker.get_metric("streamdq_waiting", dependency="registry") for worker in workers),
        "a worker reports the registry outage",
    )
    yield
    if context.registry.status:
        context.registry.status = None
    else:
        context.registry.start()


@contextmanager
def flush_redis(context, rng):
    context.redis.primary.client.flushall()
    yield


@contextmanager
def fill_redis(context, rng):
    context.redis.primary.client.config_set("maxmemory", 1)
    yield
    context.redis.primary.client.config_set("maxmemory", 0)


@contextmanager
def stop_redis(context, rng):
    """The primary restarts from a snapshot that lacks its latest claims."""
    if rng.random() < 0.5:
        with suppress(redis.ResponseError):  # it is already saving, for its replica
            context.redis.primary.client.save()
        time.sleep(0.5)
    context.redis.primary.stop()
    yield
    context.redis.primary.start()


@contextmanager
def fail_over_redis(context, rng):
    """A stale replica is promoted. The former primary has crashed, or accepts writes until the fault ends."""
    context.redis.pause_replication()
    time.sleep(1)
    if rng.random() < 0.5:
        context.redis.primary.stop()
    context.redis.promote_replica()
    yield
    context.redis.replica.start()
    context.redis.resume_replication()


@contextmanager
def fail_back_redis(context, rng):
    """The primary is demoted, synchronises from a stale replica, and is promoted again without a restart."""
    context.redis.pause_replication()
    time.sleep(1)
    context.redis.fail_over()
    yield
    context.redis.fail_over()


@contextmanager
def restart_broker(context, rng):
    """One broker shuts down or crashes. With several brokers, the workers continue meanwhile."""
    wait_until(partial(_is_fully_replicated, context.environment.broker), "all replicas are in sync")
    broker = rng.choice(context.brokers)
    if len(context.brokers) == 1:
        # A cluster's only broker can skip the markers of a transaction that is ending; see docs/compatibility.md.
        with _suspend_workers(list(filter(_is_active, context.environment.workers))):
            time.sleep(0.5)  # for the commits that were already sent
            broker.stop()
    elif rng.random() < 0.5:
        broker.stop()
    else:
        broker.kill_process()
    yield
    broker.start()
    context.environment.broker.connect_clients()


@contextmanager
def kill_worker(context, rng):
    """The first worker is never killed, so that its memory usage can reveal a leak."""
    worker = rng.choice(context.environment.workers[1:])
    worker.kill_process()
    worker.start()
    yield


@contextmanager
def replace_worker(context, rng):
    """A member leaves the group gracefully, and a new one joins."""
    worker = rng.choice(context.environment.workers[1:])
    worker.stop()
    yield
    worker.start()


@contextmanager
def freeze_worker(context, rng):
    with _suspend_workers([rng.choice(context.environment.workers)]):
        yield


@contextmanager
def delete_group_offsets(context, rng):
    """Deletion has the effect of expiry. Both require an empty group, so the workers' sessions must time out first."""
    groups = [context.gate.group, f"{context.gate.group}:monitors"]
    with _suspend_workers(context.environment.workers):
        for group in groups:
            wait_until(partial(_try_delete_group, context.environment.broker.address, group), f"{group} is deleted")
    yield


@contextmanager
def _suspend_workers(workers):
    for worker in workers:
        worker.send_signal(SIGSTOP)
    try:
        yield
    finally:
        for worker in workers:
            worker.send_signal(SIGCONT)


def _is_active(worker):
    return worker.is_running() and psutil.Process(worker.pid).status() != psutil.STATUS_STOPPED


def _try_delete_group(address, group):
    """Use a new client: an admin client keeps a group's coordinator cached after a leader election has moved it."""
    try:
        Broker(address).delete_group(group)
    except KafkaException as error:  # the group still has members, or its coordinator is moving
        return error.args[0].code() == KafkaError.GROUP_ID_NOT_FOUND
    return True


def _is_fully_replicated(broker):
    partitions = [partition for topic in broker.list_topics().values() for partition in topic.partitions.values()]
    return all(len(partition.isrs) == len(partition.replicas) for partition in partitions)


class FaultSpec(NamedTuple):
    component: str  # faults of one component never overlap
    durations_seconds: list[int]  # one is chosen at random
    weight: int  # higher for faults with a short recovery


# Overlapping faults begin in this order and end in reverse, as some need a service that a later one stops.
# A freeze may end before the group's session timeout, after it, or after a transaction's.
FAULT_SPECS = {
    add_partition: FaultSpec("partitions", [1, 3], 1),
    replace_worker: FaultSpec("worker", [0, 2], 1),
    stop_registry: FaultSpec("registry", [2, 4], 3),
    send_backfill: FaultSpec("backfill", [0], 2),
    send_future_timestamps: FaultSpec("timestamps", [0], 2),
    send_poison_records: FaultSpec("poison", [0], 2),
    delay_bids: FaultSpec("bids", [3, 12], 1),
    delete_group_offsets: FaultSpec("worker", [0], 1),
    flush_redis: FaultSpec("redis", [0], 1),
    fill_redis: FaultSpec("redis", [2, 4], 1),
    stop_redis: FaultSpec("redis", [1, 4], 1),
    fail_over_redis: FaultSpec("redis", [0, 3], 1),
    fail_back_redis: FaultSpec("redis", [0, 3], 1),
    kill_worker: FaultSpec("worker", [0], 2),
    freeze_worker: FaultSpec("worker", [3, 8, 12], 1),
    restart_broker: FaultSpec("kafka", [0, 2, 12], 2),
}
FAILOVER_FAULTS = {fail_over_redis, fail_back_redis}
