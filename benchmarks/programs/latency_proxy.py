"""Forwards a loopback port to another, so that each round trip takes at least a millisecond longer."""

import socket
import sys
import threading
import time
from contextlib import suppress


def forward_bytes(source: socket.socket, target: socket.socket, delay_seconds: float) -> None:
    with suppress(OSError):
        while data := source.recv(1 << 20):
            time.sleep(delay_seconds)
            target.sendall(data)


def main(port: int, target_port: int) -> None:
    listener = socket.create_server(("127.0.0.1", port))
    while True:
        client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", target_port))
        for forward_arguments in ((client, server, 0), (server, client, 0.001)):
            forward_arguments[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=forward_bytes, args=forward_arguments, daemon=True).start()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
