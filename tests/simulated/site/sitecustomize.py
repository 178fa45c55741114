"""On `PYTHONPATH`: gives the process the simulated machine in the folder that `SIMULATED_GPU` names."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent

if folder := os.environ.get("SIMULATED_GPU"):
    sys.path.insert(0, root := str(HERE.parents[2]))
    from tests.simulated.machine import Machine
    from tests.simulated.switch import plug_in

    sys.path.remove(root)
    plug_in(Machine(folder))

# Python runs only the first `sitecustomize` that it finds, so run the next.
others = [path for path in sys.path if Path(path).resolve() != HERE]
if spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others):
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
