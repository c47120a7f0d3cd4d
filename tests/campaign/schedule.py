"""The fault schedule. The seed determines the order; recovery times determine how many faults overlap."""

import random
import time
from dataclasses import dataclass
from typing import NamedTuple

from tests.campaign.faults import FAULT_SPECS, kill_worker

_OVERLAP_PROBABILITY = 0.2  # the chance that a fault is due together with the one before


@dataclass
class FaultRound:
    """Faults that overlap. The next round waits until the gate has recovered from this one."""

    faults: list
    duration_seconds: float

    @property
    def is_single_kill(self):
        return self.faults == [kill_worker]

    @property
    def name(self):
        return " + ".join(fault.__name__.replace("_", " ") for fault in self.faults)


class _PlannedFault(NamedTuple):
    fault: object
    due_time: float
    duration_seconds: float
    components: set


def iter_fault_rounds(fault_types, fault_count, seed, duration_seconds):
    """Spread the faults over `duration_seconds`, and yield each round when it is due.

    A round takes one overdue fault per component, so slow recoveries do not lengthen the run.
    """
    pending_faults = _plan_faults(fault_types, fault_count, random.Random(seed), time.monotonic(), duration_seconds)
    while pending_faults:
        time.sleep(max(pending_faults[0].due_time - time.monotonic(), 0))
        durations_by_fault, affected_components = {}, set()
        due_faults = [planned_fault for planned_fault in pending_faults if planned_fault.due_time <= time.monotonic()]
        for planned_fault in due_faults:
            if not planned_fault.components & affected_components:
                pending_faults.remove(planned_fault)
                durations_by_fault[planned_fault.fault] = planned_fault.duration_seconds
                affected_components |= planned_fault.components
        faults = [fault for fault in FAULT_SPECS if fault in durations_by_fault]
        yield FaultRound(faults, max(durations_by_fault.values()))


def _plan_faults(fault_types, fault_count, rng, start_time, duration_seconds):
    """Plan every fault type once in random order, then shuffled cycles of the weighted types."""
    faults = rng.sample(fault_types, len(fault_types))
    weighted_faults = [fault for fault in fault_types for _ in range(FAULT_SPECS[fault].weight)]
    while len(faults) < fault_count:
        faults += rng.sample(weighted_faults, len(weighted_faults))
    plan, due_time = [], start_time
    for index, fault in enumerate(faults[:fault_count]):
        if rng.random() >= _OVERLAP_PROBABILITY:
            due_time = start_time + duration_seconds * index / fault_count
        components = {FAULT_SPECS[fault].component}
        if fault is kill_worker and faults[:index].count(fault) % 3 == 0:
            # Every third kill overlaps with no other fault, so that its recovery can be timed.
            components = {spec.component for spec in FAULT_SPECS.values()}
        plan.append(_PlannedFault(fault, due_time, rng.choice(FAULT_SPECS[fault].durations_seconds), components))
    return plan
