"""A simulated GPU, in place of the CUDA driver, nvJPEG and TensorRT's runtime. Nothing it yields is a GPU's result.

In pytest, see `fixtures.py`. Any other process gets it from two variables:

    SIMULATED_GPU=/some/folder PYTHONPATH=tests/simulated/site python ...

The folder is made if it is missing. A `settings.json` in it may set any field of `machine.Settings`. With
`{"idle": true}`, work is checked and counted but not done, which leaves the host's side to be timed.

What it models:

- Memory: Host memory, poisoned when allocated. An access out of bounds, to a freed block or to another GPU's block
  is a fatal error. A copy from pageable memory is staged, and arrives only in its stream's order, even with
  `cuMemcpyHtoD`.
- Streams and events: Work waits until something waits for it, so a missing synchronisation gives a wrong answer. A
  thread that waits does not hold up other threads. A call without a current context fails.
- CUDA graphs: They hold copies, memsets, kernels and engines, from any stream that joins. A capture refuses
  allocation, waiting and unjoined branches. Any thread's use of the legacy stream invalidates a capture that a
  blocking stream has joined.
- Kernels: NVRTC compiles the source, and g++ compiles it again for the host, with shared memory, barriers, warp
  shuffles and atomics. The setting `seed` shuffles the blocks and each block's threads, and shared memory is
  poisoned for each block. The libraries are kept in `~/.cache/trtbuild-simulated-kernels`.
- Engines: TensorRT-RTX really builds the plan. Running it evaluates its `INetworkDefinition` with
  `trtbuild/builder/reference/network`. Tensors need an alignment of 256. An engine forks onto auxiliary streams,
  which are blocking unless the caller gives its own. An RTX plan can be captured only if it was built with
  `REQUIRE_USER_ALLOCATION`.
- Lifetimes: Execution contexts and instantiated graphs take device memory. No object keeps its parent alive: graphs
  must go before their contexts, contexts before their engine, and the engine before its runtime.
- The `tensorrt` flavour: RTX's layer API, plus plugin layers. A plugin is made again from its serialised fields,
  and its own `on_shape_change` and `enqueue` are called. EfficientNMS is written from NVIDIA's description.
- NVDEC: FFmpeg's own decoder, behind PyAV's `HWAccel`. Frames arrive on the legacy stream, in blocks that are
  poisoned and reused once dropped.
- nvJPEG: Pillow, behind nvJPEG's C prototypes.

`test_interface.py` holds its names and signatures against the real libraries'. To use a further driver call, add it
to `driver.py`.

The fixture `flavor` runs a test with each flavour, and `simulated` gives it a machine of its own:

    def test_a_full_gpu(simulated, bundle):
        simulated.change(gpus=["L4", "L40S"], memory=1 << 16)
        with pytest.raises(trtbuild.DeviceError, match="OUT_OF_MEMORY"):
            trtbuild.load(bundle, "cuda:1")
        assert simulated.counts()["device bytes held"] == 0

`change` takes any field of `machine.Settings`, and `wrong` plants one of the silent faults in `faults.py`. A plan that
was built elsewhere loads after `simulated.teach(bundle)`. `counts()` has each call by its name, the work done and the
bytes moved, and these:

- `device bytes held`, `pinned bytes held`: Memory in use now
- `graphs held`, `streams held`, `contexts held`, `engines held`, `runtimes held`: Objects alive now. The streams
  are those from `cuStreamCreate`, and the contexts are execution contexts.
- `destroyed out of order`: Objects that were destroyed before one that needs them
- `legacy stream uses`: Calls on stream 0 or 1, and synchronous copies
"""
