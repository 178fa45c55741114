import io
import zipfile

from trtbuild.builder.reference.network.readback import ReadBack
from trtbuild.builder.reference.network.record import read_network
from trtbuild.builder.stages import prepare


def zipped(folder, inside="my model/"):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for file in folder.iterdir():
            archive.writestr(inside + file.name, file.read_bytes())
        archive.writestr(f"__MACOSX/{inside}._config.json", b"\0")
    return content.getvalue()


def read_back(bundle, layers=None):
    """The network that the bundle's plan was compiled from."""
    source, toolchain, *_ = prepare(bundle, None, None, {})
    with source.define(toolchain) as net:
        return ReadBack(read_network(net.trt, net.definition), layers)
