"""Records in a database, and bundles in a folder or in S3."""

from trtbuild_api.service.store.store import Store

__all__ = ["Store"]
