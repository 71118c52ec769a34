"""An environment in which no client of S3 or Azure finds the user's account, or leaves loopback."""

import os
import socket
from contextlib import contextmanager

ACCESS_KEY, SECRET_KEY, REGION = "dummy-key", "dummy-secret", "us-east-1"
AWS_ACCOUNT = {
    "AWS_ACCESS_KEY_ID": ACCESS_KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    "AWS_DEFAULT_REGION": REGION,
    "AWS_EC2_METADATA_DISABLED": "true",
}
"""With these and an endpoint, a client has no reason to look for credentials."""

_INHERITED = ("AWS_", "AZURE_", "IDENTITY_", "MSI_", "MODFS_S3_", "MODFS_AZ_", "MODFS_ABFS")


@contextmanager
def variables(values):
    """Set variables, or remove those that are None. Only these are put back afterwards."""
    before = {name: os.environ.get(name) for name in values}
    _assign(values)
    try:
        yield
    finally:
        _assign(before)


def _assign(values):
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def sealed_environment():
    """Replace the clouds' variables. Every address left is a port of ours that refuses to talk."""
    with socket.socket() as dead_end:
        dead_end.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{dead_end.getsockname()[1]}"
        values = {name: None for name in os.environ if name.startswith(_INHERITED)} | {
            **AWS_ACCOUNT,
            "AWS_ENDPOINT_URL": f"http://{nowhere}",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://{nowhere}",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "BOTO_CONFIG": os.devnull,
            # Leaves DefaultAzureCredential only the variables, of which none is set.
            "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
            "AZURE_POD_IDENTITY_AUTHORITY_HOST": f"http://{nowhere}",
            "AZURE_AUTHORITY_HOST": f"https://{nowhere}",
        }
        for name in "NO_PROXY", "no_proxy":
            values[name] = ",".join(filter(None, [os.environ.get(name), "127.0.0.1"]))
        with variables(values):
            yield
