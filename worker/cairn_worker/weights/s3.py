"""A model's files under a prefix of an S3 bucket. Credentials, region and endpoint come as for any AWS tool."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import boto3
from boto3.exceptions import Boto3Error
from botocore.exceptions import BotoCoreError, ClientError

from cairn_worker.weights.sources import Files, SourceError


def s3_files(place: str, folder: Path) -> Files:
    """`place` is BUCKET/PATH. The listing's digest stands in for a commit."""
    bucket, _, path = place.partition("/")
    prefix = path.strip("/") + "/" if path.strip("/") else ""
    with _explained():
        client = boto3.Session().client("s3")
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        tags = {one["Key"].removeprefix(prefix): one["ETag"] for page in pages for one in page.get("Contents", ())}
    tags = {name: tag for name, tag in sorted(tags.items()) if _is_file(name)}
    if not tags:
        raise SourceError("it holds no files. Name the folder that has the model, not a file")

    def fetch(name: str) -> Path:
        target = folder / name
        if not target.exists():  # A file gets its name only once it is whole.
            target.parent.mkdir(parents=True, exist_ok=True)
            with _explained():
                client.download_file(bucket, prefix + name, str(target))
        return target

    return Files(list(tags), fetch, commit=hashlib.sha256(repr(tags).encode()).hexdigest()[:40])


def _is_file(name: str) -> bool:
    """A key may name a folder, or lead out of ours. Hidden ones could pass for Cairn's own marks."""
    parts = PurePosixPath(name).parts
    return bool(parts) and not name.endswith("/") and not any(part.startswith((".", "/")) for part in parts)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (Boto3Error, BotoCoreError, ClientError, ValueError) as error:
        raise SourceError(str(error)) from error
