"""Import these from `tests.support.services`."""

from tests.support.services import AWS_SETTINGS, S3, Postgres, Valkey, program, reserved_port, tethered

__all__ = ["AWS_SETTINGS", "S3", "Postgres", "Valkey", "program", "reserved_port", "tethered"]
