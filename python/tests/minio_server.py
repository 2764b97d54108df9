"""A real S3 server."""

import hashlib
import hmac
import http.client
import os
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from processes import eventually
from store import SECRET


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def put(port, path, body=b""):
    """Whether the server took it. `path` must need no escaping."""
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    digest, scope = hashlib.sha256(body).hexdigest(), f"{now[:8]}/us-east-1/s3/aws4_request"
    headers = {"host": f"127.0.0.1:{port}", "x-amz-content-sha256": digest, "x-amz-date": now}
    names, lines = ";".join(headers), [f"{name}:{value}" for name, value in headers.items()]
    request = hashlib.sha256("\n".join(["PUT", path, "", *lines, "", names, digest]).encode())
    signature = f"AWS4{SECRET}".encode()
    for part in [*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{request.hexdigest()}"]:
        signature = hmac.digest(signature, part.encode(), "sha256")
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential=dummy/{scope}, SignedHeaders={names}, "
        f"Signature={signature.hex()}"
    )
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("PUT", path, body, headers)
            return connection.getresponse().status == 200
    except ConnectionError:
        return False


@contextmanager
def minio(home):
    """The port of a server with an empty s3://bucket, and its process."""
    port, program = free_port(), os.environ.get("TAILCUT_TEST_MINIO", "minio")
    variables = {"PATH": os.environ["PATH"], "HOME": str(home)}
    variables |= {"MINIO_ROOT_USER": "dummy", "MINIO_ROOT_PASSWORD": SECRET}
    variables |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    options = ["--quiet", "--address", f"127.0.0.1:{port}", "--certs-dir", home / "certs"]
    with subprocess.Popen([program, "server", home / "data", *options], env=variables) as server:
        try:
            eventually(lambda: put(port, "/bucket"))
            yield port, server
        finally:
            server.kill()


@contextmanager
def minio_with(files, home):
    """The endpoint of a server whose s3://bucket holds the folder `files`."""

    def upload(path):
        return put(port, f"/bucket/{path.relative_to(files)}", path.read_bytes())

    with minio(home) as (port, _):
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(upload, [p for p in files.rglob("*") if p.is_file()]))
        yield f"http://127.0.0.1:{port}"
