"""A moto server on loopback, and an environment in which no client can look anywhere else."""

import contextlib
import os
import subprocess
import sys

import boto3
import pytest

import modfs

# The S3 application alone, since moto's dispatcher would guess the service of every request.
_PROGRAM = """
import logging, sys, threading
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server

logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.server_port, flush=True)
sys.stdin.read()
"""
_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy-key",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


@contextlib.contextmanager
def serving_s3():
    """Yield a boto3 client of a server that has `s3://bucket`, with modfs configured for it."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "MODFS_S3_"))]:
            patch.delenv(name)
        for name, value in _ENVIRONMENT.items():
            patch.setenv(name, value)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([sys.executable, "-c", _PROGRAM], **pipes) as server:
            try:
                endpoint = f"http://127.0.0.1:{int(server.stdout.readline())}"
                patch.setenv("AWS_ENDPOINT_URL", endpoint)
                client = boto3.Session().client("s3", endpoint_url=endpoint)
                client.create_bucket(Bucket="bucket")
                modfs.configure("s3://bucket", storage_options={"endpoint_url": endpoint})
                yield client
            finally:
                server.kill()
                modfs.configure("s3://bucket", storage_options=None, exclusive_create=None)
