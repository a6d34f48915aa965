"""A local S3 server that can be slow, throttle, deny and hang up. As a script, it runs in moto's own environment."""

import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

PYTHON = Path(__file__).parents[1] / ".venv-moto/bin/python"
ERRORS = {"throttle": ("503 Slow Down", "SlowDown"), "deny": ("403 Forbidden", "AccessDenied")}


class Server:
    def __init__(self, port: int) -> None:
        self._address = f"http://127.0.0.1:{port}"
        self.environment = {
            "AWS_ENDPOINT_URL": self._address,
            "AWS_ACCESS_KEY_ID": "MADEUPKEY0123456",
            "AWS_SECRET_ACCESS_KEY": "made-up-secret-0123456789",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "2",
            "NO_PROXY": "127.0.0.1",
        }
        self._call("PUT", "/bucket")

    def behave(self, delay_s: float = 0, fault: str = "", on: str = "", every: int = 1) -> list[str]:
        """Set the delay, and a fault for every so many requests that hold `on`. Return the requests since last time."""
        rules = {"delay_s": delay_s, "fault": fault, "on": on, "every": every}
        requests: list[str] = json.loads(self._call("POST", "/_behave", json.dumps(rules).encode()))
        return requests

    def upload(self, source: Path, key: str) -> str:
        import fsspec

        fs = fsspec.filesystem("s3", skip_instance_cache=True)
        files = [file for file in source.rglob("*") if file.is_file()] if source.is_dir() else [source]
        fs.pipe({f"bucket/{key}/{x.relative_to(source).as_posix()}".removesuffix("/."): x.read_bytes() for x in files})
        return f"s3://bucket/{key}"

    def _call(self, method: str, path: str, data: bytes | None = None) -> bytes:
        with build_opener(ProxyHandler({})).open(Request(self._address + path, data, method=method)) as response:
            return bytes(response.read())


@contextmanager
def serving() -> Iterator[Server]:
    """Yield a server with an empty s3://bucket, which this process's environment names."""
    before = dict(os.environ)
    with subprocess.Popen([PYTHON, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        server = Server(int(process.stdout.readline()))
        os.environ.update(server.environment)
        try:
            yield server
        finally:
            process.kill()
            for name in server.environment:
                os.environ.pop(name)
            os.environ.update({name: before[name] for name in server.environment if name in before})


def serve() -> None:
    from threading import Thread

    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    moto, requests = create_backend_app("s3"), list[str]()
    rules: dict[str, Any] = {"delay_s": 0, "fault": ""}

    def application(environ: dict[str, Any], respond: Any) -> Iterable[bytes]:
        if environ["PATH_INFO"] == "/_behave":
            rules.update(json.loads(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))), count=0)
            respond("200 OK", [])
            seen, requests[:] = json.dumps(requests).encode(), []
            return [seen]
        requests.append(request := f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}?{environ['QUERY_STRING']}")
        time.sleep(rules["delay_s"])
        fault = rules["fault"] if rules["fault"] and rules["on"] in request else ""
        rules["count"] = rules.get("count", 0) + bool(fault)
        if not fault or rules["count"] % rules["every"]:
            return moto(environ, respond)  # type: ignore[no-any-return]
        if fault == "hang up":
            body = b"".join(moto(environ, respond))
            return [body[: len(body) // 2]]
        status, code = ERRORS[fault]
        respond(status, [("Content-Type", "application/xml")])
        return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]

    logging.disable(logging.CRITICAL)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    sys.stdin.read()  # Until whoever started it has ended.


if __name__ == "__main__":
    serve()
