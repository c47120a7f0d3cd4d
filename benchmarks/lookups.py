"""Measures the load time, memory and batch time of lookup files with a million entries. It needs no server."""

import gc
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path

import orjson
import psutil

from streamdq.config.rules import compile_rules
from streamdq.core.batch import Batch
from streamdq.core.engine import Engine
from streamdq.formats.json.codec import JsonFormat

ENTRY_COUNTS, BATCH_SIZES, RUN_COUNT = (1_000, 1_000_000), (10, 12_000), 30
# The keyword, a function from 24 random bits to a value, and the suffix that makes an entry of a value.
CASES: dict[str, tuple[str, Callable[[int], str], str]] = {
    "domains": ("not_in_file", lambda number: f"publisher-{number:08}.example", ""),
    "IPv4 networks": ("not_in_cidr", lambda number: str(IPv4Address(number << 8)), "/24"),
    "IPv6 networks": ("not_in_cidr", lambda number: str(IPv6Address(0x200100 << 104 | number << 80)), "/48"),
}


def measure_batch_seconds(engine: Engine, values: list[bytes]) -> float:
    start_seconds = time.process_time()
    engine.evaluate_batch(Batch(values))
    return time.process_time() - start_seconds


def measure_file(keyword: str, path: Path, values: list[bytes]) -> str:
    """Run in a new process, so that memory that an earlier case freed is not reused."""
    baseline_engine = Engine(compile_rules({"fields": {"value": {"type": "string"}}}, Path()), JsonFormat())
    measure_batch_seconds(baseline_engine, values)
    start_bytes, start_seconds = psutil.Process().memory_info().rss, time.process_time()
    engine = Engine(compile_rules({"fields": {"value": {keyword: path.name}}}, path.parent), JsonFormat())
    load_seconds = time.process_time() - start_seconds
    gc.collect()
    cells = [f"{load_seconds:6.2f} s", f"{(psutil.Process().memory_info().rss - start_bytes) / 1e6:5.0f} MB"]
    for batch_size in BATCH_SIZES:
        batches = [values[run * batch_size : (run + 1) * batch_size] for run in range(RUN_COUNT)]
        runs = [[measure_batch_seconds(item, batch) for item in (engine, baseline_engine)] for batch in batches]
        lookup_seconds, baseline_seconds = map(min, zip(*runs, strict=True))
        cells.append(f"{(lookup_seconds - baseline_seconds) * 1000:8.2f} ms")
    return "".join(f"{cell:>15}" for cell in cells)


def main() -> None:
    rng = random.Random(0)
    print(f"CPU time. A batch's time is what the rule adds to `type`, as the best of {RUN_COUNT} different batches.")
    headings = ["entries", "load", "added RSS", *(f"{size:,} records" for size in BATCH_SIZES)]
    print(f"{'':14}" + "".join(f"{heading:>15}" for heading in headings))
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
        path = Path(directory, "entries.txt")
        for name, (keyword, format_value, suffix) in CASES.items():
            value_count = RUN_COUNT * max(BATCH_SIZES)
            values = [orjson.dumps({"value": format_value(rng.getrandbits(24))}) for _ in range(value_count)]
            for entry_count in ENTRY_COUNTS:
                numbers = rng.sample(range(2**24), entry_count)
                path.write_text("".join(f"{format_value(number)}{suffix}\n" for number in numbers))
                print(f"{name:14}{entry_count:15,}{executor.submit(measure_file, keyword, path, values).result()}")


if __name__ == "__main__":
    main()
