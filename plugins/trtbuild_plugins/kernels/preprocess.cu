// Scales differently sized RGB images into one batch: each into its own rectangle, normalised, in the engine's layout.
// A thread makes one pixel. Defines: PLANAR, for float NCHW in place of uint8 NHWC; BGR.

// It is data, so that one CUDA graph serves images of any size, wherever they are.
struct alignas(16) Image {
  const unsigned char* pixels;               // the top left one
  // For Pillow's filters, a list for each row and then for each column: a first pixel, and its and the next ones'
  // weights. Null for OpenCV's linear filter.
  const int* weights;
  int row_step, column_step, channel_step;   // in bytes. Signed steps express every EXIF orientation.
  int height, width;
  short paired;  // only the two rows that each scaled row is made from are there, in order
  short vertical_first;
  int top, left, scaled_height, scaled_width;
  int row_taps, column_taps;  // how many weights each list has
};

struct Arguments {
  const Image* images;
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

__device__ inline void linear(const Image& p, int y, int x, int (&colour)[3]) {
  Taps row = taps(y, p.scaled_height, p.height), column = taps(x, p.scaled_width, p.width);
  if (p.paired) row.near = 2 * y, row.far = row.near + 1;
#pragma unroll
  for (int c = 0; c < 3; ++c) {
    auto across = [&](long long line) {
      const unsigned char* start = p.pixels + line * p.row_step + (long long)c * p.channel_step;
      int near = start[(long long)column.near * p.column_step], far = start[(long long)column.far * p.column_step];
      return (near * (ONE - column.weight) + far * column.weight) >> 4;
    };
    int sum = ((ONE - row.weight) * across(row.near) >> 16) + (row.weight * across(row.far) >> 16);
    colour[c] = (sum + 2) >> 2;
  }
}

// The arithmetic is Pillow's: 22-bit weights, and two passes, of which the first is rounded to bytes.
constexpr int BITS = 22, HALF = 1 << (BITS - 1);
__device__ inline int to_byte(int sum) { return min(max(sum >> BITS, 0), 255); }

__device__ inline void antialiased(const Image& p, int y, int x, int (&colour)[3]) {
  struct Pass { const int* list; int count; long long step; };
  const Pass down = {p.weights + y * (p.row_taps + 1), p.row_taps, p.row_step};
  const Pass across = {p.weights + p.scaled_height * (p.row_taps + 1) + x * (p.column_taps + 1), p.column_taps, p.column_step};
  const Pass first = p.vertical_first ? down : across, second = p.vertical_first ? across : down;
  int total[3] = {HALF, HALF, HALF};
  for (int i = 0; i < second.count; ++i) {
    const unsigned char* at = p.pixels + (second.list[0] + i) * second.step + first.list[0] * first.step;
    int line[3] = {HALF, HALF, HALF};
    for (int j = 1; j <= first.count; ++j, at += first.step)
      for (int c = 0, weight = first.list[j]; c < 3; ++c) line[c] += at[(long long)c * p.channel_step] * weight;
    for (int c = 0; c < 3; ++c) total[c] += to_byte(line[c]) * second.list[1 + i];
  }
  for (int c = 0; c < 3; ++c) colour[c] = to_byte(total[c]);
}

extern "C" __global__ void __launch_bounds__(THREADS) run(const __grid_constant__ Arguments a) {
  unsigned index = blockIdx.x * THREADS + threadIdx.x, item = index;
  if (index >= a.count) return;
  int x = a.width.peel(item), y = a.height.peel(item);
  const Image p = a.images[item];

  int colour[3] = {int(a.fill), int(a.fill), int(a.fill)};
  if (unsigned(y - p.top) < p.scaled_height && unsigned(x - p.left) < p.scaled_width) {
    if (p.weights) antialiased(p, y - p.top, x - p.left, colour);
    else linear(p, y - p.top, x - p.left, colour);
  }

  unsigned plane = a.height.value * a.width.value, pixel = y * a.width.value + x;
#pragma unroll
  for (int c = 0; c < 3; ++c) {
    float value = colour[BGR ? 2 - c : c];
    if (PLANAR) static_cast<float*>(a.batch)[(item * 3 + c) * plane + pixel] = (value / a.divide_by - a.mean[c]) / a.deviation[c];
    else static_cast<unsigned char*>(a.batch)[(item * plane + pixel) * 3 + c] = value;
  }
}
