"""What needs the `cluster` extra: S3, the broker and the worker. This module itself imports without it."""

import importlib.util

from trtbuild import InputError


def require_extra() -> None:
    if missing := [
        name for name in ("boto3", "celery", "psycopg", "redis") if not importlib.util.find_spec(name)
    ]:
        raise InputError(f"A cluster needs {', '.join(missing)}. Run: pip install 'trtbuild[cluster]'")
