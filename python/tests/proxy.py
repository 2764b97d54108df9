"""A proxy in front of a real S3 server, which holds or refuses writes and records requests."""

import http.client
import threading
import uuid
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

from minio_server import minio_with

REFUSAL = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class Proxy(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, behind):
        super().__init__(("127.0.0.1", 0), Relay)
        self.behind = urlsplit(behind).port
        self.url = f"s3://bucket/{uuid.uuid4().hex}"
        self.refusing = False
        self.requests, self.stopped = [], []
        self._held, self._changed = None, threading.Condition()

    def hold(self, text=""):
        """Writes whose path has this text wait until `release`."""
        with self._changed:
            self._held = text
            self._changed.notify_all()

    def release(self):
        self.hold(None)

    def wait_for_turn(self, path):
        def may_pass():
            return self._held is None or self._held not in path

        with self._changed:
            if not may_pass():
                self.stopped.append(path)
            self._changed.wait_for(may_pass)

    def answered(self, method, ending):
        return sum(it[0] == method and it[1].endswith(ending) for it in list(self.requests))

    def handle_error(self, *_):
        """Clients are killed on purpose."""


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, length = self.server, int(self.headers.get("content-length", 0))
        body, path = self.rfile.read(length), urlsplit(self.path).path
        if len(body) < length:
            raise ConnectionError
        if self.command in ("PUT", "POST"):
            proxy.wait_for_turn(path)
            if proxy.refusing:
                return self.answer(403, [("Content-Length", len(REFUSAL))], REFUSAL)
        with closing(http.client.HTTPConnection("127.0.0.1", proxy.behind)) as server:
            server.request(self.command, self.path, body, dict(self.headers))
            reply = server.getresponse()
            body, headers = reply.read(), reply.getheaders()
        if reply.chunked:
            headers = [it for it in headers if it[0].lower() != "transfer-encoding"]
            headers.append(("Content-Length", len(body)))
        proxy.requests.append((self.command, path))
        self.answer(reply.status, headers, body)

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


@contextmanager
def empty_minio(parent=None):
    with (
        TemporaryDirectory(prefix="minio-", dir=parent, ignore_cleanup_errors=True) as home,
        minio_with(Path(home, "nothing"), Path(home)) as endpoint,
    ):
        yield endpoint


@contextmanager
def proxy_to(endpoint):
    with Proxy(endpoint) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.release()
            proxy.shutdown()
