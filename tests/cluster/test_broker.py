"""The broker's client, without a worker."""

import pytest

from tests.support.services import frozen
from trtbuild_api.service.settings import Settings

pytestmark = pytest.mark.cluster


def test_an_acknowledgement_that_times_out_frees_its_place(valkey):
    from trtbuild_api.service.cluster.broker import make_app

    app = make_app(Settings(broker_url=valkey.fresh_url()), socket_timeout=1)
    with app.connection_for_read() as connection, connection.SimpleQueue("parts") as queue:
        queue.channel.basic_qos(prefetch_count=1)
        queue.put(1)
        message = queue.get_nowait()
        assert not queue.channel.qos.can_consume()
        with frozen(valkey.process):
            message.ack()
        assert queue.channel.qos.can_consume()
