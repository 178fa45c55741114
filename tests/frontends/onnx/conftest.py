import pytest

import trtbuild
from tests.frontends.onnx.models import model


@pytest.fixture
def build(tmp_path):
    """Unverified unless asked. The file's name says nothing of its format."""

    def run(source, **options):
        made = model(source) if isinstance(source, str) else source
        path = tmp_path / "model.bin"
        path.write_bytes(made if isinstance(made, bytes) else made.SerializeToString())
        return trtbuild.build(path, **{"verify": False} | options)

    return run
