"""Celery carries a part's number to a worker that can build its target. The database decides who builds it."""

import logging
import re
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from celery import Celery
from kombu.transport import redis as redis_transport
from kombu.transport import virtual
from redis import AuthenticationError, Redis, RedisError, ResponseError

from trtbuild import InputError
from trtbuild_api.service.settings import Settings
from trtbuild_api.service.store import Store

TASK = "trtbuild.build"
_UNREACHABLE = "The broker cannot be reached, so builds wait: %s"
_log = logging.getLogger("trtbuild_api.builds")


class _ForgivingQoS(redis_transport.QoS):
    """kombu goes on counting a message whose acknowledgement failed, so its worker would never get another."""

    def ack(self, delivery_tag: str) -> None:
        try:
            super().ack(delivery_tag)  # type: ignore[no-untyped-call]
        except RedisError as error:  # the message comes again, and is dropped
            virtual.QoS.ack(self, delivery_tag)  # type: ignore[no-untyped-call]
            _log.warning("The broker did not take an acknowledgement: %s", error)


def broker_queue(queue: str) -> str:
    return f"trtbuild.{queue}"


def _kombu_url(url: str) -> str:
    parts = urlsplit(url)
    query = dict(parse_qsl(parts.query))
    if not re.fullmatch(r"/?[0-9]*", parts.path) or not parts.hostname:
        raise InputError("TRTBUILD_BROKER_URL is not like valkey://:password@host:6379/0.")
    scheme = parts.scheme.replace("valkey", "redis")
    if scheme == "rediss":  # kombu's own default is to trust any certificate
        query.setdefault("ssl_cert_reqs", "required")
    return parts._replace(scheme=scheme, query=urlencode(query)).geturl()


def check_broker(settings: Settings) -> None:
    """A broker that is down may come back, but one that turns us away will not change its mind."""
    try:
        with Redis.from_url(
            _kombu_url(settings.broker_url), socket_connect_timeout=3, socket_timeout=3
        ) as client:
            client.ping()
    except (AuthenticationError, ResponseError) as error:
        raise InputError(f"The broker refuses TRTBUILD_BROKER_URL: {error}") from error
    except (TypeError, ValueError) as error:
        raise InputError("TRTBUILD_BROKER_URL has an unknown or invalid option after its `?`.") from error
    except RedisError as error:
        _log.warning(_UNREACHABLE, error)


def make_app(settings: Settings, **transport: Any) -> Celery:
    redis_transport.Channel.QoS = _ForgivingQoS
    app = Celery("trtbuild", set_as_current=False)
    url = _kombu_url(settings.broker_url)
    app.conf.update(
        broker_read_url=url,  # these two win over a CELERY_BROKER_URL that is meant for another program
        broker_write_url=url,
        broker_transport_options={
            "visibility_timeout": settings.visibility_seconds,
            "socket_connect_timeout": 3,
            "socket_timeout": 3,
            "socket_keepalive": True,
            **transport,
        },
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        accept_content=["json"],
        task_serializer="json",
        task_ignore_result=True,
        task_publish_retry=False,
        # Together these keep a busy worker from holding a message that an idle one could take.
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        worker_enable_remote_control=False,
        worker_redirect_stdouts=False,
    )
    return app


class Dispatcher:
    """A replica's side of the broker."""

    def __init__(self, store: Store, settings: Settings) -> None:
        check_broker(settings)
        self._store = store
        self._app = make_app(settings, max_retries=0)

    def send(self) -> None:
        """A message that cannot be sent, or is lost, goes again a lease later."""
        if not (due := self._store.parts.to_send()):
            return
        try:
            with self._app.connection_for_write() as connection:
                for serial, queue in due:
                    self._app.send_task(TASK, [serial], queue=broker_queue(queue), connection=connection)
        except Exception as error:  # kombu lets its transport's own errors through
            _log.warning(_UNREACHABLE, error)
