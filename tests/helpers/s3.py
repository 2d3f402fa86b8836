"""A real S3 server on loopback, with made-up keys, and a proxy that gives it outages."""

import contextlib
import math
import os
import socket
import subprocess
import sys
import threading
import uuid

from helpers.support import wait_until

KEY, SECRET = "made-up-key-id", "made-up-secret-3c1f9a"


class S3Server:
    def __enter__(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(self.port)]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_CONFIG_FILE": os.devnull,
        }
        wait_until(self._answers, 60, "the S3 server's start")
        import s3fs

        self.files = s3fs.S3FileSystem(
            key=KEY, secret=SECRET, endpoint_url=self.env["AWS_ENDPOINT_URL"], use_listings_cache=False
        )
        return self

    def _answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def new_bucket(self):
        """Returns its URL."""
        self.files.mkdir(name := uuid.uuid4().hex)
        return f"s3://{name}"

    def names(self, url):
        """The paths of all files under a URL."""
        return sorted(path.removeprefix(url.removeprefix("s3://") + "/") for path in self.files.find(url))

    @contextlib.contextmanager
    def given_to(self, kernel, env=None):
        """Put the variables in a kernel's environment for a while. Yields the options that forward them to Spark."""
        env = env or self.env
        kernel.run(f"import os; _before_s3 = dict(os.environ); os.environ.update({env!r})")
        try:
            yield " ".join(f"--env {name}" for name in env)
        finally:
            kernel.run("import os; os.environ.clear(); os.environ.update(_before_s3)")

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


class Proxy:
    """Stands in front of an `S3Server`. `env` leads through it. It begins open."""

    def __init__(self, server):
        self._server_port = server.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.env = {**server.env, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._listener.getsockname()[1]}"}
        self.uploaded = 0  # The bytes that have been passed to the server.
        self.failed = 0  # The requests that have not.
        self._sockets, self._threads = [], []
        self.open()
        self._start(self._accept)

    def open(self):
        self._limit, self._outage = math.inf, "close"

    def close(self, after_bytes=0):
        """Cut each connection as it is used, from now or once this many more bytes have been uploaded."""
        self._limit, self._outage = self.uploaded + after_bytes, "close"

    def hang(self):
        """Take requests, and never answer them."""
        self._limit, self._outage = 0, b""

    def answer(self, status, code, message="Made up."):
        """Answer each request with one of S3's errors."""
        body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        head = f"HTTP/1.1 {status} {code}\r\nConnection: close\r\nContent-Length: {len(body)}"
        self._limit, self._outage = 0, f"{head}\r\n\r\n{body}".encode()

    def _start(self, work, *arguments):
        self._threads.append(thread := threading.Thread(target=work, args=arguments, daemon=True))
        thread.start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._server_port))
                self._sockets += [client, server]
                self._start(self._pass_requests, client, server)
                self._start(self._pass_answers, server, client)

    def _pass_requests(self, client, server):
        with contextlib.suppress(OSError):
            while (data := client.recv(1 << 16)) and self.uploaded < self._limit:
                self.uploaded += len(data)
                server.sendall(data)
            self.failed += bool(data)
            if data and (outage := self._outage) != "close":
                client.sendall(outage)
                while client.recv(1 << 16):
                    pass
        _shut(client, server)

    def _pass_answers(self, server, client):
        with contextlib.suppress(OSError):
            while data := server.recv(1 << 16):
                client.sendall(data)
        _shut(client, server)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _shut(self._listener)
        self._threads[0].join()
        _shut(*self._sockets)
        for thread in self._threads:
            thread.join()
        for each in (self._listener, *self._sockets):
            each.close()


def _shut(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
