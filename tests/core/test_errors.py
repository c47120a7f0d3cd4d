import pickle

from streamdq.core.errors import Unavailable


def test_unavailable_keeps_its_message_and_attributes_across_processes():
    error = pickle.loads(pickle.dumps(Unavailable("connection refused", "redis")))

    assert (str(error), error.cause, error.dependency) == ("redis: connection refused", "connection refused", "redis")
