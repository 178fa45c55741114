"""A simulated GPU, in place of the CUDA driver, nvJPEG and TensorRT's runtime. Nothing it yields is a GPU's result.

In pytest, see `fixtures.py`. Any other process gets it from two variables:

    SIMULATED_GPU=/some/folder PYTHONPATH=tests/simulated/site python ...

The folder is made if it is missing. A `settings.json` in it may set any field of `machine.Settings`.
"""
