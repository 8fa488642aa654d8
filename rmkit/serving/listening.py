"""Where the server listens, and how it stops."""

from __future__ import annotations

import ipaddress
import socket
from dataclasses import dataclass
from typing import Any

import uvicorn

from rmkit.endpoint import ApiKey
from rmkit.errors import InputError
from rmkit.options.serve import ServeOptions
from rmkit.serving.service import RewardService

KEEP_ALIVE_SECONDS = 120  # longer than clients keep an idle connection, so that none is closed under a request


@dataclass(frozen=True)
class Address:
    """An address that the options allow the server to use."""

    family: socket.AddressFamily
    location: Any

    @classmethod
    def of(cls, options: ServeOptions) -> Address:
        """Any address but loopback needs a key, or `--allow-no-key`."""
        try:
            found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise InputError(f"--host {options.host} is no address of this machine: {error}.") from None
        family, _, _, _, location = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        has_key = ApiKey(options.api_key_variable).is_set
        if not (ipaddress.ip_address(location[0]).is_loopback or has_key or options.allow_no_key):
            raise InputError(
                f"--host {options.host} lets other machines use the server, and it has no key. "
                f"Put one in {options.api_key_variable}, or pass --allow-no-key on a network that you trust."
            )
        return cls(family, location)

    def bind(self) -> socket.socket:
        """Take the port before a model loads. Connections are refused until the server runs."""
        # asyncio turns Nagle's algorithm off only on a socket that names its protocol.
        bound = socket.socket(self.family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            bound.bind(self.location)
        except OSError as error:
            bound.close()
            host, port = self.location[:2]
            raise InputError(f"Cannot use port {port} on {host}: {error.strerror}. Choose another --port.") from None
        return bound


def url_of(bound: socket.socket) -> str:
    """The URL of a bound socket."""
    host, port = bound.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def http_server(service: RewardService) -> uvicorn.Server:
    """On SIGTERM or Ctrl-C, it stops accepting connections and answers the requests that it already has."""
    config = uvicorn.Config(
        service.app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    return uvicorn.Server(config)
