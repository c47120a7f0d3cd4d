from itertools import islice

from streamdq.infra.backoff import iter_backoff_seconds


def test_the_delay_doubles_up_to_the_maximum():
    assert list(islice(iter_backoff_seconds(5, 60), 6)) == [5, 10, 20, 40, 60, 60]
