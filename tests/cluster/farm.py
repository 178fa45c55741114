"""Replicas and workers on loopback, and the tiny graphs that they build."""

import itertools
import json
import os
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import safetensors.numpy

from tests.support.server import COMMAND, Hold, Server, wait_for
from tests.support.services import kill_family, tethered

ATTEMPT = "Reading the weights"
_GRAPH = {
    "format": 1,
    "inputs": [{"name": "x", "shape": [-1, 2]}],
    "nodes": [{"op": "mul", "inputs": ["x", "factor"], "outputs": ["y"]}],
    "outputs": ["y"],
}
_factors = itertools.count(2)


class Scaling:
    """A graph that no other test builds. Its answers tell it from every other."""

    def __init__(self):
        self.factor = next(_factors)
        self._weights = safetensors.numpy.save({"factor": np.float32([self.factor] * 2)})

    def submit(self, replica, **fields):
        files = [("weights", ("factor.safetensors", self._weights))]
        fields = {"verify": False, "target": "sm89"} | fields
        return replica.submit(("scaling.json", json.dumps(_GRAPH).encode()), files=files, **fields)

    def start(self, replica, **fields):
        answer = self.submit(replica, wait=False, **fields)
        assert answer.status_code == 202, answer.text
        return answer.json()["id"]

    def build(self, replica, **fields):
        return succeeded(replica, self.start(replica, **fields))

    def answers(self, replica, ref):
        answer = infer(replica, ref)
        return answer.is_success and answer.json()["outputs"][0]["data"] == [self.factor, -2 * self.factor]


def infer(replica, ref):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, -2]}
    return replica.http.post(f"/v2/models/{ref}/infer", json={"inputs": [tensor]})


def succeeded(replica, build_id):
    build = replica.ended(build_id)
    assert build["status"] == "succeeded", build
    return build


def listed(replica, what):
    return replica.http.get(f"/v1/{what}", params={"limit": 1000}).raise_for_status().json()["items"]


def engine_ids(replica):
    return {engine["id"] for engine in listed(replica, "engines")}


def log_of(replica, build_id):
    return replica.http.get(f"/v1/builds/{build_id}/log").raise_for_status().text


class Worker:
    def __init__(self, process, log):
        self.process, self.log, self.is_gone = process, log, False

    def runs(self, pid):
        return self.process.poll() is None and self.process.pid in [
            parent.pid for parent in psutil.Process(pid).parents()
        ]

    def stop(self):
        self.is_gone = True
        self.process.terminate()

    def kill(self):
        self.is_gone = True
        kill_family(self.process)


class Farm(ExitStack):
    """All that it starts ends with it."""

    def __init__(self, folder, postgres, valkey, s3, **settings):
        super().__init__()
        self._folder, self._numbers = folder, itertools.count()
        self._hold, self._workers = Hold(folder), []
        self.holding = self._hold.holding
        self.settings = {
            "database_url": postgres.fresh_url(),
            "broker_url": valkey.fresh_url(),
            "storage_url": s3.fresh_url(),
        } | settings

    @property
    def environment(self):
        return os.environ | {f"TRTBUILD_{name.upper()}": str(value) for name, value in self.settings.items()}

    def replica(self, **settings):
        return self.enter_context(Server(self._new_folder("replica"), **self.settings | settings))

    def worker(self, *targets):
        folder = self._new_folder("worker")
        command = [*COMMAND, "worker", "--flavor", "rtx", "--data-dir", str(folder / "data")]
        command += [flag for target in targets for flag in ("--target", target)]
        environment = self.environment | self._hold.environment()
        log = self.enter_context((folder / "worker.log").open("a"))
        self._workers.append(
            Worker(self.enter_context(tethered(command, log, env=environment)), Path(log.name))
        )
        return self._workers[-1]

    def wait_for_workers(self, replica):
        """Until `replica` lists as many as are running."""

        def all_listed():
            running = [worker for worker in self._workers if not worker.is_gone]
            for worker in running:
                assert worker.process.poll() is None, worker.log.read_text()
            answer = replica.http.get("/v1/workers")
            return answer.is_success and len(answer.json()["items"]) == len(running)

        wait_for(all_listed, every=0.1)

    def _new_folder(self, kind):
        folder = self._folder / f"{kind}-{next(self._numbers)}"
        folder.mkdir()
        return folder
