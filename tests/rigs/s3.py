"""A real S3 server: MinIO, from conda-forge."""

import asyncio
from contextlib import contextmanager

import boto3
import rattler

from cairn_cli.processes import free_ports
from tests.rigs.services import service
from tests.rigs.templates import CACHE

_PACKAGE = "minio-server ==2025.01.20.14.49.07"
_USER, _PASSWORD = "cairn", "the-test-password"


async def _install(prefix):
    records = await rattler.solve(["conda-forge"], [_PACKAGE], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


def minio():
    if not (program := CACHE / "minio/bin/minio").exists():
        asyncio.run(_install(CACHE / "minio"))
    return program


@contextmanager
def s3_server(host="127.0.0.1"):
    """Yields the variables that reach it, and a client. It has the bucket `models`."""
    [port] = free_ports(1)
    settings = {"MINIO_ROOT_USER": _USER, "MINIO_ROOT_PASSWORD": _PASSWORD, "MINIO_BROWSER": "off"}
    command = [minio(), "--config-dir={folder}/config", "server", "{folder}/data", f"--address={host}:{port}"]
    with service(command, port, environment=settings | {"MINIO_UPDATE": "off"}) as server:
        server.url = f"http://{host}:{port}"
        server.wait_for("/minio/health/cluster")
        access = {"aws_access_key_id": _USER, "aws_secret_access_key": _PASSWORD}
        client = boto3.client("s3", endpoint_url=server.url, **access)
        client.create_bucket(Bucket="models")
        variables = {name.upper(): value for name, value in access.items()}
        yield variables | {"AWS_ENDPOINT_URL": server.url, "AWS_EC2_METADATA_DISABLED": "true"}, client


if __name__ == "__main__":
    print(minio())
