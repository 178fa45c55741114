"""A Compose file's services as processes on loopback, where there is no container engine.

Each has the command, environment, volumes and health check that `docker-compose config` and the Dockerfile give it.
Only addresses, ports and the place of /data are changed.
"""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.deploy.tools import ROOT, services_of
from tests.support.server import wait_for
from tests.support.services import program, reserved_port, tethered

DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
INHERITED = ("PYTHONPATH", "SIMULATED_GPU", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "HOME")


def instruction(name):
    """The text of the Dockerfile's last such line."""
    return re.findall(rf"(?m)^{name} (.*)", DOCKERFILE)[-1]


def with_the_images_defaults(service):
    image_environment = dict(pair.split("=") for pair in instruction("ENV").split())
    check = ["CMD", *json.loads(instruction("HEALTHCHECK").partition(" CMD ")[2])]
    return service | {
        "command": json.loads(instruction("ENTRYPOINT"))
        + (service["command"] or json.loads(instruction("CMD"))),
        "environment": image_environment | {"TRTBUILD_PORT": "8000"} | service["environment"],
        "healthcheck": service.get("healthcheck", {"test": check}),
    }


class Processes(ExitStack):
    def __init__(self, file, folder, postgres_port=None):
        super().__init__()
        self.services = {
            name: with_the_images_defaults(service) if "build" in service else service
            for name, service in services_of(file).items()
        }
        self.ports = {port: self.free_port() for port in (8000, 8001, 6379, 8333)}
        self._folder, self._postgres_port = folder, postgres_port

    def free_port(self):
        return self.enter_context(reserved_port())

    @contextmanager
    def running(self, name, *flags, address="127.0.0.1"):
        """Yields the process, which may not be healthy yet. `flags` follow the service's command."""
        command = [self._moved(name, part, address) for part in (*self.services[name]["command"], *flags)]
        if name == "s3":
            command.insert(0, "weed")  # its image's entry point
        options = {"env": self._environment(name, address), "cwd": self.data(name)}
        with self.log(name).open("a") as log, tethered(command, log, **options) as process:
            yield process

    def is_healthy(self, name, address="127.0.0.1"):
        kind, *check = (
            self._moved(name, part, address) for part in self.services[name]["healthcheck"]["test"]
        )
        command = {"CMD": check, "CMD-SHELL": ["sh", "-c", *check]}[kind]
        return (
            subprocess.run(command, env=self._environment(name, address), capture_output=True).returncode == 0
        )

    def wait_until_healthy(self, name, process, address="127.0.0.1"):
        def is_healthy():
            assert process.poll() is None, self.log(name).read_text()
            return self.is_healthy(name, address)

        wait_for(is_healthy, every=0.3)

    def log(self, name):
        return self._folder / f"{name}.log"

    def data(self, name):
        """The named volume at /data, or else a folder of the service's own."""
        volumes = {volume["target"]: volume["source"] for volume in self.services[name].get("volumes", [])}
        folder = self._folder / volumes.get("/data", f"{name}-own")
        folder.mkdir(exist_ok=True)
        return folder

    def _environment(self, name, address):
        own = {
            key: self._moved(name, value, address)
            for key, value in self.services[name]["environment"].items()
        }
        folders = [Path(sys.executable).parent, os.defpath]
        if self._postgres_port:
            own["PGPORT"] = str(self._postgres_port)
            folders.insert(1, Path(program("postgres")).parent)
        inherited = {key: os.environ[key] for key in INHERITED if key in os.environ}
        return inherited | own | {"PATH": os.pathsep.join(map(str, folders))}

    def _moved(self, name, text, address):
        text = text.replace("valkey-cli", "valkey-cli -p 6379")
        text = re.sub(r"\b(8000|8001|6379|8333)\b", lambda port: str(self.ports[int(port[0])]), text)
        text = re.sub(r"0\.0\.0\.0|127\.0\.0\.1", address, text)
        text = re.sub(r"(@|http://)(postgres|valkey|s3)\b", r"\g<1>127.0.0.1", text)
        return text.replace("/data", str(self.data(name)))
