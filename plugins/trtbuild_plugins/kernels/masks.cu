// Weighs the prototypes for each kept detection, in the cells around its box, and packs the sums for the host.
// A block makes one mask at a time. T is the prototypes' dtype. Defines: PROTOTYPES; MARGIN, in cells; BLOCKS, for
// each image.

struct Cut { int left, top, width, height, start; };  // start is -1 if there was no room

struct Arguments {
  const T* prototypes;      // [batch, PROTOTYPES, height, width]
  const unsigned* summary;  // the selection kernels'
  const float* rows;
  Cut* cuts;                // [batch, most_rows]
  float* logits;            // [batch, capacity]
  unsigned* used;           // [batch], from 0
  int height, width, stride;
  unsigned most_rows, capacity;
};

extern "C" __global__ void __launch_bounds__(THREADS) run(const __grid_constant__ Arguments a) {
  __shared__ float row[6 + PROTOTYPES];
  __shared__ Cut shared_cut;
  const unsigned image = blockIdx.x / BLOCKS, kept = a.summary[2 * image], plane = a.height * a.width;
  for (unsigned index = blockIdx.x % BLOCKS; index < kept; index += BLOCKS) {
    const unsigned entry = image * a.most_rows + index;
    for (int i = threadIdx.x; i < 6 + PROTOTYPES; i += THREADS) row[i] = a.rows[entry * (6 + PROTOTYPES) + i];
    __syncthreads();
    if (threadIdx.x == 0) {
      auto edge = [&](int corner, int shift, int cells) {
        float at = row[corner] == row[corner] ? row[corner] : 0;
        return int(fminf(fmaxf(floorf(at / a.stride) + shift, 0), cells));
      };
      Cut cut = {edge(0, -1, a.width), edge(1, -1, a.height)};
      cut.width = max(edge(2, MARGIN + 1, a.width) - cut.left, 0);
      cut.height = max(edge(3, MARGIN + 1, a.height) - cut.top, 0);
      const unsigned size = cut.width * cut.height, start = atomicAdd(a.used + image, size);
      cut.start = start + size <= a.capacity ? int(start) : -1;
      a.cuts[entry] = shared_cut = cut;
    }
    __syncthreads();
    const Cut cut = shared_cut;
    for (int cell = threadIdx.x; cut.start >= 0 && cell < cut.width * cut.height; cell += THREADS) {
      const T* from = a.prototypes + 1ULL * image * PROTOTYPES * plane;
      from += (cut.top + cell / cut.width) * a.width + cut.left + cell % cut.width;
      float sum = 0;
#pragma unroll
      for (int i = 0; i < PROTOTYPES; ++i) sum += row[6 + i] * widen(from[i * plane]);
      a.logits[1ULL * image * a.capacity + cut.start + cell] = sum;
    }
    __syncthreads();
  }
}
