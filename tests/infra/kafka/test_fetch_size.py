from streamdq.infra.kafka.fetch_size import WINDOW_SECONDS, FetchSizeController

MAX_FETCH_BYTES = 4_000_000


def run_windows(controller, count, byte_count, *, record_bytes=200, is_full=False, is_lagging=True):
    """Return the fetch size after each of `count` windows that read `byte_count` bytes."""
    sizes = []
    for _ in range(count):
        controller.add_batch(byte_count // record_bytes, byte_count, is_full=is_full)
        controller.end_window(WINDOW_SECONDS, is_lagging=is_lagging)
        sizes.append(controller.fetch_bytes)
    return sizes


def test_a_lagging_reader_with_an_empty_queue_grows_to_the_maximum():
    sizes = run_windows(FetchSizeController(MAX_FETCH_BYTES), 5, 2_000_000)
    assert sizes == [64_000, 256_000, 1_024_000, 4_000_000, 4_000_000]
    assert run_windows(FetchSizeController(50_000), 2, 2_000_000) == [50_000, 50_000]


def test_growth_stops_before_a_response_expands_past_128_mb():
    controller, compression_ratio = FetchSizeController(MAX_FETCH_BYTES), 2900
    for _ in range(10):
        run_windows(controller, 1, controller.fetch_bytes * compression_ratio, record_bytes=100_000)
    assert 64_000_000 < controller.fetch_bytes * compression_ratio <= 128_000_000


def test_a_reader_that_is_caught_up_follows_its_traffic_up_to_64_kb():
    controller = FetchSizeController(MAX_FETCH_BYTES)
    for byte_count, expected_size in [(3000, 1000), (10_000, 10_000), (30_000, 10_000), (5_000_000, 64_000)]:
        assert set(run_windows(controller, 100, byte_count, is_lagging=False)) == {expected_size}


def test_an_outage_does_not_raise_the_size():
    assert set(run_windows(FetchSizeController(MAX_FETCH_BYTES), 100, 0)) == {1000}


def test_a_busy_reader_grows_once_and_only_for_small_records():
    sizes = run_windows(FetchSizeController(MAX_FETCH_BYTES), 100, 5_000_000, is_full=True)
    assert sizes == [1000] * 5 + [64_000] * 95
    sizes = run_windows(FetchSizeController(MAX_FETCH_BYTES), 1000, 50_000_000, record_bytes=100_000, is_full=True)
    assert set(sizes) == {1000}


def test_the_size_shrinks_only_when_a_smaller_one_would_suffice():
    controller = FetchSizeController(MAX_FETCH_BYTES)
    assert run_windows(controller, 1, 1_000_000) + run_windows(controller, 1, 4_000_000) == [64_000, 256_000]
    assert set(run_windows(controller, 500, 3_000_000, is_lagging=False)) == {256_000}
    assert run_windows(controller, 500, 1_000_000, is_lagging=False) == [256_000] * 119 + [64_000] * 381
    assert run_windows(controller, 120, 0, is_lagging=False)[-1] == 1000
