// Scales differently sized RGB images into one batch: bilinear, centred, normalised, in the engine's layout.
// A thread makes one pixel. Defines: PLANAR, for float NCHW in place of uint8 NHWC; BGR.

// It is data, so that one CUDA graph serves images of any size, wherever they are.
struct alignas(16) Picture {
  const unsigned char* pixels;               // the top left one
  int row_step, column_step, channel_step;   // in bytes. Signed steps express every EXIF orientation.
  int height, width;
  int paired;  // only the two rows that each scaled row is made from are there, in order
  int top, left, scaled_height, scaled_width;
};

struct Arguments {
  const Picture* pictures;
  void* batch;
  unsigned count, fill;
  float divide_by, mean[3], deviation[3];  // by plane
  Divisor width, height;
};

// The arithmetic is that of OpenCV's INTER_LINEAR, with its 11-bit weights and its truncations.
constexpr int ONE = 2048;
struct Taps { int near, far, weight; };

__device__ inline Taps taps(int position, int scaled, int size) {
  float centre = float((2LL * position + 1) * size - scaled) / float(2 * scaled), whole = floorf(centre);
  int near = whole;
  return {min(max(near, 0), size - 1), min(near + 1, size - 1), int(rintf((centre - whole) * ONE))};
}

extern "C" __global__ void __launch_bounds__(THREADS) run(const __grid_constant__ Arguments a) {
  unsigned index = blockIdx.x * THREADS + threadIdx.x, item = index;
  if (index >= a.count) return;
  int x = a.width.peel(item), y = a.height.peel(item);
  const Picture p = a.pictures[item];

  float colour[3] = {float(a.fill), float(a.fill), float(a.fill)};
  if (unsigned(y - p.top) < p.scaled_height && unsigned(x - p.left) < p.scaled_width) {
    Taps row = taps(y - p.top, p.scaled_height, p.height), column = taps(x - p.left, p.scaled_width, p.width);
    if (p.paired) row.near = 2 * (y - p.top), row.far = row.near + 1;
#pragma unroll
    for (int c = 0; c < 3; ++c) {
      auto across = [&](long long line) {
        const unsigned char* start = p.pixels + line * p.row_step + (long long)c * p.channel_step;
        int near = start[(long long)column.near * p.column_step], far = start[(long long)column.far * p.column_step];
        return (near * (ONE - column.weight) + far * column.weight) >> 4;
      };
      int sum = ((ONE - row.weight) * across(row.near) >> 16) + (row.weight * across(row.far) >> 16);
      colour[BGR ? 2 - c : c] = (sum + 2) >> 2;
    }
  }

  unsigned plane = a.height.value * a.width.value, pixel = y * a.width.value + x;
  for (int c = 0; c < 3; ++c)
    if (PLANAR)
      static_cast<float*>(a.batch)[(item * 3 + c) * plane + pixel] = (colour[c] / a.divide_by - a.mean[c]) / a.deviation[c];
    else static_cast<unsigned char*>(a.batch)[(item * plane + pixel) * 3 + c] = colour[c];
}
