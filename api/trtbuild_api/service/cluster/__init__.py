"""What needs the `cluster` extra: S3, the broker and the worker."""
