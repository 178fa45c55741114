"""Uploads and bundles in S3, with a cache of bundles on the local disk."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from trtbuild import InputError
from trtbuild.core.files import MIB
from trtbuild_api.service.problems import UnavailableError
from trtbuild_api.service.store.breaker import CircuitBreaker
from trtbuild_api.service.store.files import Files
from trtbuild_api.service.store.space import writing_to

_log = logging.getLogger("trtbuild_api.storage")
_UNREACHABLE = "The storage cannot be reached."
_CLIENT = Config(
    connect_timeout=3,
    read_timeout=8,
    retries={"mode": "standard", "total_max_attempts": 2},
    # Not every S3 server knows the newer checksums, and a bundle has hashes of its own.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)


class S3Files(Files):
    def __init__(self, folder: Path, url: str, cache_mb: int) -> None:
        self._breaker = CircuitBreaker(_UNREACHABLE, BotoCoreError)
        self._client, self._bucket, self._prefix = _connect(url)
        self._cache, self._cache_bytes = folder / "bundles", cache_mb * MIB
        self._cache.mkdir(exist_ok=True)
        super().__init__(folder)

    def put(self, key: str, source: Path) -> None:
        for path in filter(Path.is_file, sorted(source.rglob("*"))):
            name = f"{self._prefix}{key}/{path.relative_to(source).as_posix()}"
            with path.open("rb") as file, self._reaching():
                self._client.put_object(Bucket=self._bucket, Key=name, Body=file)

    def get(self, key: str, scratch: Path) -> Path:
        with self._reaching():
            for name in self._objects(key):
                parts = name.removeprefix(f"{self._prefix}{key}/").split("/")
                if {"", ".", ".."}.isdisjoint(parts):
                    scratch.joinpath(*parts[:-1]).mkdir(parents=True, exist_ok=True)
                    with scratch.joinpath(*parts).open("wb") as file:
                        shutil.copyfileobj(
                            self._client.get_object(Bucket=self._bucket, Key=name)["Body"], file, MIB
                        )
        return scratch

    def cached(self, key: str) -> Path:
        copy = self._copy_of(key)
        with suppress(FileNotFoundError):
            os.utime(copy)
            return copy
        scratch = self.scratch()
        try:
            with writing_to(self.folder):
                self.get(key, scratch)
            self._make_room(_size(scratch))
            with suppress(OSError):  # another thread has fetched it too
                scratch.rename(copy)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return copy

    def forget(self, key: str) -> bool:
        shutil.rmtree(self._copy_of(key), ignore_errors=True)
        return True

    def ids(self, parent: str) -> list[str]:
        with self._reaching():
            names = self._objects(parent.rstrip("/"))
        return sorted({name.removeprefix(f"{self._prefix}{parent}").partition("/")[0] for name in names})

    def delete(self, key: str) -> bool:
        self.forget(key)
        with suppress(UnavailableError), self._reaching():
            for name in self._objects(key):
                self._client.delete_object(Bucket=self._bucket, Key=name)
            return True
        return False

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            with self._breaker.guard():
                yield
        except (BotoCoreError, ClientError) as error:
            _log.warning("The storage failed: %s", error)
            raise UnavailableError(_UNREACHABLE) from error

    def _objects(self, key: str) -> list[str]:
        lister = self._client.get_paginator("list_objects_v2")
        pages = lister.paginate(Bucket=self._bucket, Prefix=f"{self._prefix}{key}/")
        return [entry["Key"] for page in pages for entry in page.get("Contents", ())]

    def _copy_of(self, key: str) -> Path:
        return self._cache / key.rpartition("/")[2]

    def _make_room(self, needed: int) -> None:
        """The least recently used copies go."""
        with suppress(FileNotFoundError):  # another process is making room too
            for copy in sorted(self._cache.iterdir(), key=os.path.getmtime, reverse=True):
                if (needed := needed + _size(copy)) > self._cache_bytes:
                    shutil.rmtree(copy, ignore_errors=True)


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def _connect(url: str) -> tuple[Any, str, str]:
    """The client, the bucket and the prefix. The bucket is made if it is missing."""
    parts = urlsplit(url)
    bucket, query = parts.hostname, dict(parse_qsl(parts.query))
    if not bucket or query.keys() - {"endpoint", "region"} or "@" in parts.path + query.get("endpoint", ""):
        raise InputError(
            "TRTBUILD_STORAGE_URL is not like s3://bucket/prefix?endpoint=http://host:8333&region=NAME."
        )
    # An instance role is for the operator to ask for.
    os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    keys = [unquote(part) if part else None for part in (parts.username, parts.password)]
    prefix = f"{parts.path.strip('/')}/".lstrip("/")
    try:
        session = boto3.Session(*keys, region_name=query.get("region"))
        client = session.client("s3", endpoint_url=query.get("endpoint"), config=_CLIENT)
        _ensure_bucket(client, bucket, prefix)
    except (BotoCoreError, ClientError, ValueError) as error:
        raise InputError(
            f"Cannot use the bucket {bucket}: {error}. Check TRTBUILD_STORAGE_URL, AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY."
        ) from error
    return client, bucket, prefix


def _ensure_bucket(client: Any, bucket: str, prefix: str) -> None:
    """Keys that are limited to the prefix may list it, but may not ask about the bucket."""
    try:
        client.list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=1)
    except ClientError as error:
        if error.response["Error"]["Code"] not in ("404", "NoSuchBucket"):
            raise
        region = client.meta.region_name
        where = {"CreateBucketConfiguration": {"LocationConstraint": region}}
        with suppress(client.exceptions.BucketAlreadyOwnedByYou, client.exceptions.BucketAlreadyExists):
            client.create_bucket(Bucket=bucket, **({} if region in ("us-east-1", "aws-global") else where))
        client.list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=1)
