"""Servers that others wrote, each started on loopback with an empty bucket named `bucket`.

with minio() as server, reaching(server):
    modfs.write_bytes(f"{server.root}/file", b"data")

A server keeps its data in a temporary directory, below `parent` if that is given.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from tests.servers.environment import (
    ACCESS_KEY,
    AWS_ACCOUNT,
    REGION,
    SECRET_KEY,
    sealed_environment,
    variables,
)
from tests.servers.install import installed

BUCKET = "bucket"
# Azurite's built-in account, whose key is published.
ACCOUNT = "devstoreaccount1"
ACCOUNT_KEY = (
    "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw=="
)
_SECONDS_TO_START = 120

# The S3 application alone, since moto's dispatcher would guess the service of every request.
_MOTO = """
import logging, sys
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server

logging.getLogger("werkzeug").setLevel(logging.ERROR)
make_server("127.0.0.1", int(sys.argv[1]), create_backend_app("s3"), threaded=True).serve_forever()
"""


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    directory: str | None = None
    bucket: str = BUCKET

    @property
    def root(self):
        return f"{self.scheme}://{self.bucket}"

    def with_new_bucket(self):
        """The same server, with an empty bucket that modfs has never met."""
        other = replace(self, bucket=f"b{uuid.uuid4().hex[:12]}")
        self.create_bucket(other.bucket)
        return other

    def behind(self, relay):
        """The same server, as the clients of a relay see it."""
        return replace(self, url=relay.url)


class S3Server(Server):
    scheme = "s3"

    @property
    def environment(self):
        return {**AWS_ACCOUNT, "AWS_ENDPOINT_URL": self.url}

    def client(self, **config):
        """A boto3 client. The arguments are those of botocore's `Config`."""
        from botocore.config import Config

        return _boto3_session().client("s3", endpoint_url=self.url, config=Config(**config))

    def create_bucket(self, name):
        self.client(retries={"total_max_attempts": 1}).create_bucket(Bucket=name)

    def objects(self, prefix=""):
        """The bytes of each object, by the rest of its key, read without modfs."""
        client = self.client()
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix)
        keys = [item["Key"] for page in pages for item in page.get("Contents", ())]
        replies = ((key, client.get_object(Bucket=self.bucket, Key=key)) for key in keys)
        return {key.removeprefix(prefix): reply["Body"].read() for key, reply in replies}


class AzureServer(Server):
    scheme = "az"

    @property
    def account_url(self):
        return f"{self.url}/{ACCOUNT}"

    @property
    def connection_string(self):
        return (
            f"DefaultEndpointsProtocol=http;AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY};"
            f"BlobEndpoint={self.account_url};"
        )

    @property
    def environment(self):
        return {"AZURE_STORAGE_CONNECTION_STRING": self.connection_string}

    def client(self, container=None, **options):
        """The SDK's `ContainerClient`, with these options."""
        from azure.storage.blob import ContainerClient

        container = container or self.bucket
        return ContainerClient.from_connection_string(self.connection_string, container, **options)

    def create_bucket(self, name):
        self.client(name, retry_total=0).create_container()

    def objects(self, prefix=""):
        """The bytes of each blob, by the rest of its name, read without modfs."""
        client = self.client()
        return {
            name.removeprefix(prefix): client.download_blob(name).readall()
            for name in client.list_blob_names(name_starts_with=prefix)
        }


@cache
def _boto3_session():
    import boto3

    return boto3.Session(ACCESS_KEY, SECRET_KEY, region_name=REGION)


def reaching(server):
    """Point the standard variables at a server. modfs reads them when it first meets a bucket."""
    return variables(server.environment)


@contextmanager
def moto():
    port = _reserved_port()
    with _directory() as directory:
        yield from _serve(S3Server, [sys.executable, "-c", _MOTO, port], port, directory)


@contextmanager
def minio(parent=None):
    port = _reserved_port()
    with _directory(parent) as directory:
        command = [installed("minio"), "server", "--quiet", "--address", f"127.0.0.1:{port}"]
        yield from _serve(
            S3Server,
            [*command, "--certs-dir", "certs", "data"],
            port,
            directory,
            MINIO_ROOT_USER=ACCESS_KEY,
            MINIO_ROOT_PASSWORD=SECRET_KEY,
            MINIO_UPDATE="off",
            MINIO_BROWSER="off",
            MINIO_API_DELETE_CLEANUP_INTERVAL="1s",  # Or it keeps what is deleted for minutes.
        )


@contextmanager
def seaweedfs():
    parts = ["master", "volume", "filer", "s3"]
    ports = {f"{part}.port{kind}": _reserved_port() for part in parts for kind in ("", ".grpc")}
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
        "actions": ["Admin", "Read", "Write", "List", "Tagging"],
    }
    with _directory() as directory:
        Path(directory, "keys.json").write_text(json.dumps({"identities": [identity]}))
        command = [
            *(installed("weed"), "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *(
                "-master.peers=none",
                "-master.telemetry=false",
                "-master.volumeSizeLimitMB=256",
                "-volume.max=40",
            ),
            *("-s3", "-s3.port.iceberg=0", "-s3.config=keys.json"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        yield from _serve(S3Server, command, ports["s3.port"], directory)


@contextmanager
def azurite(parent=None):
    port = _reserved_port()
    with _directory(parent) as directory:
        command = [
            *(installed("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", port),
            *("--location", directory, "--disableTelemetry", "--skipApiVersionCheck", "--silent"),
        ]
        yield from _serve(AzureServer, command, port, directory)


def _directory(parent=None):
    return tempfile.TemporaryDirectory(prefix="modfs-server-", dir=parent)


def _reserved_port():
    """A port left in TIME_WAIT: a server can bind it, and the system gives it to no one else."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
        return listener.getsockname()[1]


def _serve(kind, command, port, directory, **settings):
    log = Path(directory, "log")
    with sealed_environment(), log.open("w") as output:
        process = subprocess.Popen(
            [str(word) for word in command],
            cwd=directory,
            env=os.environ | settings,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        server = kind(f"http://127.0.0.1:{port}", process.pid, directory)
        with sealed_environment():
            _create_first_bucket(server, process, log)
        yield server
    finally:
        process.kill()
        process.wait()


def _create_first_bucket(server, process, log):
    """A server listens before it is ready, and each has its own way to say so."""
    deadline = time.monotonic() + _SECONDS_TO_START
    while True:
        try:
            socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))).close()
            return server.create_bucket(BUCKET)
        except ImportError:
            raise
        except Exception as error:
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(
                    f"{process.args[0]} did not start:\n{log.read_text()}"
                ) from error
            time.sleep(0.1)
