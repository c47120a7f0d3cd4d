"""Validation components that need neither Kafka nor Redis."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from streamdq.config.topology import load_topologies
from streamdq.core.errors import StreamdqError, Unavailable
from streamdq.gate.validation import batcher
from streamdq.gate.validation.messages import ValidationResponse


def test_requests_submitted_during_a_batch_form_the_next_batch():
    batches, started_event, release_event = [], threading.Event(), threading.Event()

    def process_batch(items):
        started_event.set()
        release_event.wait()
        batches.append(items)
        return [-item for item in items]

    async def submit_requests():
        request_batcher = batcher.Batcher(process_batch, executor)
        first_task = asyncio.create_task(request_batcher.submit_item(1, 1))
        await asyncio.to_thread(started_event.wait)
        other_tasks = [asyncio.create_task(request_batcher.submit_item(item, 1)) for item in (2, 3, 4)]
        await asyncio.sleep(0)
        other_tasks.pop(1).cancel()
        with pytest.raises(Unavailable, match="requests are waiting"):
            await request_batcher.submit_item(5, batcher.MAX_QUEUED_BYTES)
        release_event.set()
        return await asyncio.gather(first_task, *other_tasks)

    with ThreadPoolExecutor() as executor:
        assert asyncio.run(submit_requests()) == [-1, -2, -4]
    assert batches == [[1], [2, 4]]


def test_a_response_is_truncated_to_the_size_limit_and_keeps_its_verdict():
    violations = [{"rule": f"rule{index}", "message": "x" * 300} for index in range(2000)]
    encoded = ValidationResponse(id="1", gate="sales", valid=False, violations=violations).to_bytes(10_000)
    response = json.loads(encoded)
    assert len(encoded) <= 10_000 and response["valid"] is False and response["violations"][0]["rule"] == "rule0"


@pytest.mark.parametrize(
    ("first_settings", "second_settings", "cause"),
    [
        ("{requests: q, responses: q}", "null", "a separate topic"),
        ("{requests: in1, responses: r}", "null", "a separate topic"),
        ("{requests: q, responses: r}", "{requests: q, responses: s}", "has the same requests"),
        ("{requests: q, responses: r}", "{requests: r, responses: q}", "form a cycle"),
    ],
)
def test_conflicting_validation_topics_are_rejected(tmp_path, first_settings, second_settings, cause):
    (tmp_path / "rules.yaml").write_text("fields: {price: {min: 0}}")
    for index, validation_settings in enumerate([first_settings, second_settings], 1):
        topology = f"{{gate: g{index}, source: in{index}, rules: rules.yaml, validation: {validation_settings}}}"
        (tmp_path / f"g{index}.yaml").write_text(topology)
    with pytest.raises(StreamdqError, match=cause):
        load_topologies(sorted(tmp_path.glob("g*.yaml")))
