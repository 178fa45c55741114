"""Compare a build with its reference: when it is built, and again on the GPU that serves it.

`selfcheck`, `probes`, `compare` and `given` import no torch.
"""
