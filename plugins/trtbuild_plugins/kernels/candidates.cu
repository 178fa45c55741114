// Lists the scores that are over each image's threshold, in no order. A thread reads one anchor.

extern "C" __global__ void __launch_bounds__(THREADS) run(const __grid_constant__ Arguments a) {
  unsigned blocks = (a.anchors + THREADS - 1) / THREADS;
  unsigned image = blockIdx.x / blocks, anchor = blockIdx.x % blocks * THREADS + threadIdx.x;
  if (anchor >= a.anchors) return;
  visit_candidates(a, image, anchor, [&](Key key) {
    if (unsigned place = atomicAdd(a.found(image), 1u); place < a.capacity) a.keys(image)[place] = key;
  });
}
