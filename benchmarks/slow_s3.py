"""Serves a folder's subfolders as read-only S3 buckets on loopback, with a delay for each request.

Usage: python benchmarks/slow_s3.py FOLDER SECONDS. It prints its port.
moto copies a whole object for each range of it, which would hide the delay behind the server's own work.
"""

import re
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

ROOT, DELAY = Path(sys.argv[1]), float(sys.argv[2])


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        time.sleep(DELAY)
        url = urlsplit(self.path)
        path = ROOT / url.path.strip("/")
        if url.query:
            prefix = parse_qs(url.query).get("prefix", [""])[0]
            files = "".join(
                f'<Contents><Key>{prefix}{each.name}</Key><Size>{each.stat().st_size}</Size><ETag>"1"</ETag></Contents>'
                for each in sorted((path / prefix).iterdir())
            )
            self.answer(200, len(body := f"<ListBucketResult>{files}</ListBucketResult>".encode()))
            self.wfile.write(body)
            return
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        self.answer(206, count := min(last + 1, path.stat().st_size) - start)
        with path.open("rb") as file:
            self.connection.sendfile(file, start, count)

    def do_HEAD(self):
        time.sleep(DELAY)
        self.answer(200, (ROOT / self.path.strip("/")).stat().st_size)

    def answer(self, status, length):
        self.send_response_only(status)
        self.send_header("Content-Length", str(length))
        self.send_header("ETag", '"1"')
        self.end_headers()


ThreadingHTTPServer.request_queue_size = 128
server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
