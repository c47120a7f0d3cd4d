"""A TCP proxy whose target can change, like the stable address of a managed service."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

from tests.services.server import HOST


class TcpProxy(ThreadingTCPServer):
    """Setting `target_port` affects only new connections."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target_port: int) -> None:
        super().__init__((HOST, 0), BaseRequestHandler)
        self.port, self.target_port = self.server_address[1], target_port

    def finish_request(self, client_socket: socket.socket, client_address: object) -> None:
        with suppress(OSError), socket.create_connection((HOST, self.target_port)) as target_socket:
            reply_thread = threading.Thread(target=_forward_bytes, args=(target_socket, client_socket), daemon=True)
            reply_thread.start()
            _forward_bytes(client_socket, target_socket)
            reply_thread.join()


@contextmanager
def run_tcp_proxy(target_port: int) -> Iterator[TcpProxy]:
    with TcpProxy(target_port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


def _forward_bytes(source: socket.socket, destination: socket.socket) -> None:
    with suppress(OSError):
        destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while chunk := source.recv(1 << 20):
            destination.sendall(chunk)
    with suppress(OSError):
        destination.shutdown(socket.SHUT_RDWR)
