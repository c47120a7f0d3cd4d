"""Carries log records from a check's process to the parent's handlers.

Each record is one datagram, so concurrent threads, forks and interrupted calls cannot corrupt the channel.
"""

import logging
import pickle
import socket
import traceback
from typing import override

_MAX_MESSAGE_LENGTH = 16_000  # in characters, of up to 4 bytes each
_MAX_DATAGRAM_BYTES = 100_000
_MAX_RECORDS_PER_READ = 1000  # exceeds the socket's capacity; a check that logs in a loop must still time out
_EXCLUDED_ATTRIBUTES = ("args", "exc_info", "exc_text", "message")


class ForwardingHandler(logging.Handler):
    """The root logger's handler in the child."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._socket = socket.socket(fileno=descriptor)

    @override
    def emit(self, record: logging.LogRecord) -> None:
        attributes = {
            name: value
            for name, value in vars(record).items()
            if type(value) in (str, int, float, bool, type(None)) and name not in _EXCLUDED_ATTRIBUTES
        }
        attributes["msg"] = _format_message(record)
        if len(datagram := pickle.dumps(attributes)) > _MAX_DATAGRAM_BYTES:
            datagram = pickle.dumps({name: attributes.get(name) for name in ("name", "levelno", "levelname", "msg")})
        try:
            self._socket.send(datagram)
        except TimeoutError:  # raised by the signal handler that interrupts the call
            raise
        except OSError:  # the parent has closed its socket
            pass


def _format_message(record: logging.LogRecord) -> str:
    try:
        message = record.getMessage()
    except TypeError, ValueError, KeyError:  # `Handler.handleError` would print the arguments and chained exceptions
        message = f"invalid format or arguments in the logging call at {record.pathname}:{record.lineno}"
    if record.exc_info and (error := record.exc_info[1]):
        # Send only the type and the traceback: the exception's message may contain a sensitive value.
        message += f"\n{type(error).__name__}\n{''.join(traceback.format_tb(error.__traceback__))}".rstrip("\n")
    return message[:_MAX_MESSAGE_LENGTH]


def create_socket_pair() -> tuple[socket.socket, socket.socket]:
    """Return the parent's socket, which is non-blocking, and the child's."""
    receiver, sender = socket.socketpair(type=socket.SOCK_DGRAM)
    receiver.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _MAX_DATAGRAM_BYTES)
    sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _MAX_DATAGRAM_BYTES)
    receiver.setblocking(False)
    sender.setblocking(True)
    return receiver, sender


def get_logger_levels() -> dict[str, int]:
    """Return the level of the root logger, and of each logger that has its own, by name."""
    loggers = list(logging.root.manager.loggerDict.values())
    levels = {logger.name: logger.level for logger in loggers if isinstance(logger, logging.Logger) and logger.level}
    return levels | {"": logging.root.level}


def dispatch_records(receiver: socket.socket) -> None:
    """Pass the pending records to this process's handlers."""
    for _ in range(_MAX_RECORDS_PER_READ):
        try:
            datagram = receiver.recv(_MAX_DATAGRAM_BYTES)
        except BlockingIOError, ConnectionError:
            return
        record = logging.makeLogRecord(pickle.loads(datagram))
        if record.levelno > logging.root.manager.disable:
            logging.getLogger(record.name).handle(record)
