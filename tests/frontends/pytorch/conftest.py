import importlib.util
import os

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def models_extra():
    if missing := [
        x for x in ("onnxscript", "timm", "torchvision", "transformers") if not importlib.util.find_spec(x)
    ]:
        pytest.skip(f"the models extra is not installed: no {', '.join(missing)}")
