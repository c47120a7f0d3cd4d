"""Starts dedicated services and workers, injects the faults, and verifies the output."""

import random
import re
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
from confluent_kafka import Consumer, IsolationLevel, KafkaException, TopicPartition

from tests.campaign.bids import BID_PARTITION_COUNT
from tests.campaign.faults import FAILOVER_FAULTS, FAULT_SPECS, CampaignContext
from tests.campaign.impressions import EXTRA_RULES
from tests.campaign.load_generator import LoadGenerator
from tests.campaign.report import CampaignResult
from tests.campaign.schedule import iter_fault_rounds
from tests.campaign.verifier import OutputVerifier
from tests.campaign.worker import SupervisedWorker
from tests.campaign.workload import TOTAL_MONITOR_WINDOW_MS, UNIQUENESS_WINDOW_MS, Workload
from tests.harness import Broker, TestEnvironment, get_now_ms, wait_until
from tests.services import run_kafka
from tests.services.kafka import DEFAULT_TIMINGS
from tests.services.kafka_cluster import run_kafka_cluster
from tests.services.redis_failover import run_redis_failover
from tests.services.registry import run_registry

WORKER_COUNT, PARTITION_COUNT = 3, 6
_FINAL_ROUND_SECONDS = 60  # no fault is due later than this before the end
_RECOVERY_TIMEOUT_SECONDS = 180
_MIN_SECONDS_PER_FAULT = 3  # records are reserved for this long for each remaining fault
_BID_TOPIC = "bids"
_ROOT = Path(find_spec("streamdq").origin).parents[1]


@dataclass(frozen=True)
class CampaignOptions:
    fault_count: int = 300
    record_count: int = 3_000_000
    duration_seconds: int = 1860  # the load lasts this long, or until the last fault is over
    seed: int = 0
    fault_types: tuple = tuple(FAULT_SPECS)
    is_quick: bool = False  # one broker, and shortened timings


class CampaignAbortedError(Exception):
    """The gate cannot continue. Its output so far is still verified."""


def run_campaign(output_directory, options):
    result, start_time = CampaignResult(), time.monotonic()
    with ExitStack() as exit_stack:
        context = _create_context(exit_stack, output_directory, options)
        workload = context.load_generator.workload
        verifier = OutputVerifier(context.environment.broker.address, context.gate, workload)
        with ThreadPoolExecutor() as executor, ExitStack() as stop_callbacks:
            stop_event, end_time = threading.Event(), time.monotonic() + options.duration_seconds
            stop_callbacks.callback(stop_event.set)
            stop_callbacks.callback(context.load_generator.stop)
            executor.submit(_sample_memory, context.environment.workers, result.memory_samples, stop_event)
            context.load_generator.reserve_seconds = _FINAL_ROUND_SECONDS
            send_future = executor.submit(context.load_generator.send, end_time)
            verifier_future = executor.submit(verifier.follow_outputs, stop_event)
            with _record_failure(result):
                _inject_faults(context, options, send_future, result)
            if result.findings:
                context.load_generator.stop()
            with _record_failure(result):
                _drain_workload(context, send_future)
        verifier_future.result()
        verifier.wait_for_deferred_records()
        verifier.wait_for_monitor()
        header = "seconds,worker 1,worker 2,worker 3,all"
        np.savetxt(output_directory / "memory.csv", result.memory_samples, "%.0f", ",", header=header)
        for worker in context.environment.workers:
            with suppress(AssertionError):  # it exits at each start, which is already a finding
                worker.wait_until_listening()
            worker.stop()  # a graceful stop stores each open incident's worst value
            result.findings += worker.list_findings()
        _read_logs(context.environment.workers, result)
        findings, result.record_counts = verifier.verify_outputs()
    result.findings += findings
    result.displaced_count = verifier.displaced_count
    result.sent_counts = workload.count_by_kind()
    result.duration_seconds = time.monotonic() - start_time
    return result


@contextmanager
def _record_failure(result):
    """Make an error a finding, so that the gate is still drained and its output verified."""
    try:
        yield
    except CampaignAbortedError as error:
        result.findings.append(str(error))
    except Exception:
        result.findings.append(f"the campaign itself failed: {traceback.format_exc()}")


def _start_brokers(exit_stack, is_quick):
    if is_quick:
        return [exit_stack.enter_context(run_kafka())]
    return list(exit_stack.enter_context(run_kafka_cluster(DEFAULT_TIMINGS)).brokers.values())


def _create_context(exit_stack, output_directory, options):
    redis, registry = exit_stack.enter_context(run_redis_failover()), exit_stack.enter_context(run_registry())
    brokers = _start_brokers(exit_stack, options.is_quick)
    environment = TestEnvironment(Broker(",".join(broker.address for broker in brokers)), redis, output_directory)
    gate = _create_gate(environment, len(brokers))
    workload = Workload(options.record_count, options.seed)
    load_generator = LoadGenerator(workload, environment.broker, gate.source, _BID_TOPIC, registry)
    load_generator.send_first_record()
    variables = {"STREAMDQ_REGISTRY": registry.url, "PYTHONPATH": str(_ROOT)}
    if options.is_quick:  # by default, a worker finds a new partition within 30 s
        properties_path = output_directory / "kafka.properties"
        properties_path.write_text("topic.metadata.refresh.interval.ms=5000\n")
        variables["STREAMDQ_KAFKA_CONFIG"] = str(properties_path)
    redis_urls = [redis.url] * WORKER_COUNT
    if FAILOVER_FAULTS & set(options.fault_types):
        redis_urls[:2] = [redis.sentinel_url] * 2
    # With -P, workers run the streamdq that this process would import, regardless of the working directory.
    program = "-P", "-m", "streamdq", "run"
    start_worker = partial(environment.start_worker, gate, program=program, worker_class=SupervisedWorker, **variables)
    workers = [exit_stack.enter_context(start_worker(STREAMDQ_REDIS=url)) for url in redis_urls]
    _wait_until_all_joined(workers)
    print(f"{WORKER_COUNT} workers run the code in {_ROOT}", flush=True)
    consumer_settings = {"bootstrap.servers": environment.broker.address, "group.id": gate.group, "log_level": 0}
    consumer_settings |= {"isolation.level": "read_uncommitted", "reconnect.backoff.max.ms": 200}
    offset_consumer = exit_stack.enter_context(closing(Consumer(consumer_settings)))
    return CampaignContext(brokers, redis, registry, environment, gate, load_generator, offset_consumer)


def _wait_until_all_joined(workers):
    wait_until(
        lambda: all(worker.get_metric("streamdq_assigned_partitions") for worker in workers), "all workers have joined"
    )


def _create_gate(environment, replication_factor):
    rules = (Path(__file__).parents[2] / "rules/ad-impressions.yaml").read_text()
    rules = re.sub(r"unique_within: \w+", f"unique_within: {UNIQUENESS_WINDOW_MS // 1000}s", rules)
    total_monitor = f"{{measure: count, by: currency, window: {TOTAL_MONITOR_WINDOW_MS // 1000}s, every: 1s, max: 0}}"
    rules = rules.replace("monitors:\n", f"monitors:\n  total: {total_monitor}\n")
    (base_path := environment.directory / "base-rules.yaml").write_text(rules)
    rules = f"include: [{base_path}]" + EXTRA_RULES.replace("BID_TOPIC", _BID_TOPIC)
    gate = environment.create_gate(rules, 0, format={"type": "json", "framing": "registry"})
    source_settings = {"min.insync.replicas": min(replication_factor, 2), "message.timestamp.after.max.ms": 2**63 - 1}
    environment.broker.create_topic(gate.source, PARTITION_COUNT, source_settings, replication_factor)
    environment.broker.create_topic(_BID_TOPIC, BID_PARTITION_COUNT, source_settings, replication_factor)
    return gate


def _inject_faults(context, options, send_future, result):
    rng, schedule_seconds = random.Random(options.seed), max(options.duration_seconds - _FINAL_ROUND_SECONDS, 0)
    _wait_for_recovery(context, send_future)
    for fault_round in iter_fault_rounds(options.fault_types, options.fault_count, options.seed, schedule_seconds):
        remaining_seconds = (options.fault_count - result.fault_count) * _MIN_SECONDS_PER_FAULT
        context.load_generator.reserve_seconds = _FINAL_ROUND_SECONDS + remaining_seconds  # a late round needs traffic
        context.load_generator.register_new_schema()
        for worker in context.environment.workers:
            worker.wait_until_listening()  # one that has just started has no handler for SIGTERM yet
        if fault_round.is_single_kill:  # a worker without partitions would need no recovery
            _wait_until_all_joined(context.environment.workers)
        start_time_text = time.strftime("%H:%M:%S")
        with ExitStack() as active_faults:
            for fault in fault_round.faults:
                time.sleep(0.2 + rng.random() / 2)  # let the previous fault take effect
                active_faults.enter_context(fault(context, rng))
            time.sleep(fault_round.duration_seconds)
        rate = context.load_generator.records_per_second
        print(f"{start_time_text} at {rate:,.0f}/s: {fault_round.name}", end="", flush=True)
        recovery_seconds = _wait_for_recovery(context, send_future)
        result.recoveries.append((fault_round, recovery_seconds))
        recovery_text = f"recovered in {recovery_seconds:.1f} s ({result.fault_count} done)"
        print(f", for {fault_round.duration_seconds} s; {recovery_text}", flush=True)


def _wait_for_recovery(context, send_future):
    """Return the seconds until every partition commits a new record and clean's current records are readable."""
    broker, gate, load_generator = context.environment.broker, context.gate, context.load_generator
    start_time = time.monotonic()
    initial_end_offsets = dict(load_generator.workload.end_offsets)
    clean_end_offsets = None
    while time.monotonic() - start_time < _RECOVERY_TIMEOUT_SECONDS:
        if send_future.done():
            send_future.result()
        for worker in context.environment.workers:
            worker.restart_if_exited()
        with suppress(KafkaException):  # the broker may still be loading
            clean_end_offsets = clean_end_offsets or broker.get_end_offsets(gate.clean)
            partitions = range(load_generator.partition_count)
            required_offsets = {partition: initial_end_offsets.get(partition, 0) + 1 for partition in partitions}
            if send_future.done():
                required_offsets = {
                    partition: min(end_offset, load_generator.workload.end_offsets.get(partition, 0))
                    for partition, end_offset in required_offsets.items()
                }
            if _has_reached_offsets(_get_committed_offsets(context), required_offsets):
                stable_offsets = broker.get_end_offsets(gate.clean, IsolationLevel.READ_COMMITTED)
                if _has_reached_offsets(stable_offsets, clean_end_offsets):
                    return time.monotonic() - start_time
        time.sleep(0.2)
    raise CampaignAbortedError(f"guarantee 3, some partitions did not recover within {_RECOVERY_TIMEOUT_SECONDS} s")


def _get_committed_offsets(context):
    """A consumer fetches them, because the admin client crashes if the group's coordinator is still loading."""
    partitions = [TopicPartition(context.gate.source, index) for index in range(context.load_generator.partition_count)]
    return {entry.partition: max(entry.offset, 0) for entry in context.offset_consumer.committed(partitions, 2)}


def _has_reached_offsets(offsets, required_offsets):
    return all(offsets.get(partition, 0) >= offset for partition, offset in required_offsets.items())


def _drain_workload(context, send_future):
    context.load_generator.reserve_seconds = 0
    send_future.result()
    last_window_end_seconds = get_now_ms() / 1000 + 2
    _wait_for_recovery(context, send_future)

    def has_monitor_caught_up():
        watermarks = (worker.get_metric("streamdq_monitor_clock_seconds") for worker in context.environment.workers)
        return any((watermark or 0) > last_window_end_seconds for watermark in watermarks)

    try:
        wait_until(has_monitor_caught_up, "the monitors have caught up")
    except AssertionError as error:
        raise CampaignAbortedError(f"guarantee 6, {error}") from None


def _sample_memory(workers, memory_samples, stop_event):
    start_time, current_process = time.monotonic(), psutil.Process()
    while not stop_event.wait(1):
        with suppress(psutil.Error, AssertionError):  # a process is being replaced
            processes = [current_process, *current_process.children()]
            rss_mb_by_pid = {process.pid: process.memory_info().rss / 1e6 for process in processes}
            worker_rss_mb = [rss_mb_by_pid.get(worker.pid, 0) for worker in workers]
            memory_samples.append([time.monotonic() - start_time, *worker_rss_mb, sum(rss_mb_by_pid.values())])


def _read_logs(workers, result):
    logs = "".join(worker.read_log() for worker in workers)
    result.outage_counts = dict(Counter(re.findall(r"is waiting for (\w+):", logs)))
    if error_lines := re.findall(r".*(?:Traceback|Unexpected).*", logs):
        result.findings.append(
            f"workers logged {len(error_lines)} lines of unexpected errors, such as {error_lines[0]}"
        )
