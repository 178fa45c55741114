// Copies a call's table and its images from pinned host memory to the device. A graph's own copies have fixed
// sizes and addresses, and this reads them from the table. Neighbouring threads read neighbouring 16 bytes, and
// each has several reads in flight, so the bus carries full packets and a few blocks keep it busy.

constexpr int IN_FLIGHT = 4;

struct alignas(16) Transfer {
  const uint4* from;
  uint4* to;
  unsigned long long count;
};

struct Arguments {
  const uint4* table;  // it starts with the Transfer
  uint4* table_on_device;
  unsigned table_count;
};

extern "C" __global__ void __launch_bounds__(THREADS) run(const __grid_constant__ Arguments a) {
  // The last block takes the table, so that its trip over the bus does not follow the Transfer's.
  if (blockIdx.x == gridDim.x - 1) {
    for (unsigned i = threadIdx.x; i < a.table_count; i += THREADS) a.table_on_device[i] = a.table[i];
    return;
  }
  __shared__ Transfer transfer;
  if (threadIdx.x == 0) transfer = *reinterpret_cast<const Transfer*>(a.table);
  __syncthreads();
  const Transfer own = transfer;
  const unsigned long long first = blockIdx.x * THREADS + threadIdx.x, stride = (gridDim.x - 1) * THREADS;
  for (unsigned long long at = first; at < own.count; at += IN_FLIGHT * stride) {
    uint4 held[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (at + i * stride < own.count) held[i] = own.from[at + i * stride];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (at + i * stride < own.count) own.to[at + i * stride] = held[i];
  }
}
