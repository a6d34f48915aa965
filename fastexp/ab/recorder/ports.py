"""Several copies of a distributed script run at once, so each gets free ports in place of those that it names."""

import socket
from contextlib import suppress
from pathlib import Path
from typing import Any


def move_ports(distributed: Any, table: Path) -> None:
    """`table` is a folder that one run's processes share. The first to need a port decides what stands in for it."""
    if not distributed.is_available():
        return
    original = distributed.TCPStore.__init__

    def stand_in(port: int, proposal: int) -> int:
        with suppress(FileExistsError):
            (table / str(port)).symlink_to(str(proposal))
        return int((table / str(port)).readlink().name)

    def init(store: Any, *args: Any, **kwargs: Any) -> None:
        table.mkdir(exist_ok=True)
        arguments = dict(zip(("host_name", "port"), args, strict=False)) | kwargs
        if arguments["port"] and arguments.get("master_listen_fd") is None:
            with socket.create_server(("127.0.0.1", 0)) as unused:
                arguments["port"] = stand_in(arguments["port"], unused.getsockname()[1])
        original(store, arguments.pop("host_name"), arguments.pop("port"), *args[2:], **arguments)
        stand_in(store.port, store.port)  # The script may pass the real port on.

    distributed.TCPStore.__init__ = init
