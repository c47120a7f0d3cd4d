"""Runs real workers and tests them through their external interfaces. The entry point is `TestEnvironment`.

gate = environment.create_gate("fields: {price: {min: 0}}")
environment.start_worker(gate)
gate.process_records([Record({"price": -1})])
assert gate.read_quarantine()[0].rules == ["price.min"]
"""

from tests.harness.broker import Broker, Record, get_now_ms
from tests.harness.environment import TestEnvironment, run_environment
from tests.harness.gate import Gate
from tests.harness.polling import wait_until
from tests.harness.worker import Worker

__all__ = ["Broker", "Gate", "Record", "TestEnvironment", "Worker", "get_now_ms", "run_environment", "wait_until"]
