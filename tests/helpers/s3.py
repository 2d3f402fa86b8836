"""A real S3 server on loopback, with made-up keys."""

import os
import socket
import subprocess
import sys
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

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
