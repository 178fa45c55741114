// Scales differently sized RGB or YUV images into one batch: each into its own rectangle, normalised, in the engine's layout.
// A thread makes one pixel. Defines: PLANAR, for float NCHW in place of uint8 NHWC; BGR; PLANES, 1, 3 or 4.

// It is data, so that one CUDA graph serves images of any size, wherever they are.
struct alignas(16) Image {
  const unsigned char* pixels;               // the top left one
  // For Pillow's filters, a list for each row and then for each column: a first pixel, and its and the next ones'
  // weights. Null for OpenCV's linear filter.
  const int* weights;
  int row_step, column_step, channel_step;   // in bytes. Signed steps express every EXIF orientation.
  int height, width;
  short paired;  // if not 0, only the 1 or 2 rows that each scaled row is made from are there, in order
  short vertical_first;
  int top, left, scaled_height, scaled_width;
  int row_taps, column_taps;  // how many weights each list has
};

// For a video frame, whose luma the Image describes. The steps and the samples are upright, like the Image's.
struct alignas(16) Yuv {
  const unsigned char *u, *v;  // null for RGB
  int row_step, column_step;
  int top, left;  // where the Image starts in the whole frame
  short row_shift, column_shift, black;
  short floors;                               // each term, in place of rounding their sum
  int luma, red_v, green_u, green_v, blue_u;  // gains, in 13 bits
};

struct Entry { Image image; Yuv yuv; };

struct Arguments {
  const Entry* entries;
  void* batch;
  unsigned count, fill;
  float divide_by, mean[3], deviation[3];  // by plane
  Divisor width, height;
};

// The pixel at `row` and `column`. `line` is where that row is stored.
template <bool YUV>
__device__ inline void read(const Image& p, const Yuv& f, long long line, int row, int column, int (&colour)[3]) {
  const unsigned char* at = p.pixels + line * p.row_step + (long long)column * p.column_step;
  if (!YUV) {
    for (int c = 0; c < 3; ++c) colour[c] = at[(long long)c * p.channel_step];
    return;
  }
  long long chroma = (p.paired ? line : (f.top + row) >> f.row_shift) * f.row_step;
  chroma += (long long)((f.left + column) >> f.column_shift) * f.column_step;
  const int u = f.u[chroma] - 128, v = f.v[chroma] - 128, kept = f.floors ? -8192 : -1;
  const int y = ((*at - f.black) * f.luma & kept) + 4096;
  colour[0] = y + (v * f.red_v & kept);
  colour[1] = y + (u * f.green_u & kept) + (v * f.green_v & kept);
  colour[2] = y + (u * f.blue_u & kept);
  for (int c = 0; c < 3; ++c) colour[c] = min(max(colour[c] >> 13, 0), 255);
}

// The arithmetic is that of OpenCV's INTER_LINEAR, with its 11-bit weights and its truncations.
constexpr int ONE = 2048;
struct Taps { int near, far, weight; };

__device__ inline Taps taps(int position, int scaled, int size) {
  float centre = float((2LL * position + 1) * size - scaled) / float(2 * scaled), whole = floorf(centre);
  int near = whole;
  return {min(max(near, 0), size - 1), min(near + 1, size - 1), int(rintf((centre - whole) * ONE))};
}

template <bool YUV>
__device__ inline void linear(const Image& p, const Yuv& f, int y, int x, int (&colour)[3]) {
  Taps row = taps(y, p.scaled_height, p.height), column = taps(x, p.scaled_width, p.width);
  int sum[3] = {2, 2, 2};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    int source = i ? row.far : row.near, line = p.paired ? p.paired * y + i * (p.paired - 1) : source, near[3], far[3];
    read<YUV>(p, f, line, source, column.near, near);
    read<YUV>(p, f, line, source, column.far, far);
    for (int c = 0; c < 3; ++c) {
      int across = (near[c] * (ONE - column.weight) + far[c] * column.weight) >> 4;
      sum[c] += (i ? row.weight : ONE - row.weight) * across >> 16;
    }
  }
  for (int c = 0; c < 3; ++c) colour[c] = sum[c] >> 2;
}

// The arithmetic is Pillow's: 22-bit weights, and two passes, of which the first is rounded to bytes.
constexpr int BITS = 22, HALF = 1 << (BITS - 1);
__device__ inline int to_byte(int sum) { return min(max(sum >> BITS, 0), 255); }

template <bool YUV>
__device__ inline void antialiased(const Image& p, const Yuv& f, int y, int x, int (&colour)[3]) {
  struct Pass { const int* list; int count; };
  const Pass down = {p.weights + y * (p.row_taps + 1), p.row_taps};
  const Pass across = {p.weights + p.scaled_height * (p.row_taps + 1) + x * (p.column_taps + 1), p.column_taps};
  const Pass first = p.vertical_first ? down : across, second = p.vertical_first ? across : down;
  int total[3] = {HALF, HALF, HALF};
  for (int i = 0; i < second.count; ++i) {
    int outer = second.list[0] + i, inner = first.list[0], line[3] = {HALF, HALF, HALF}, pixel[3];
    for (int j = 1; j <= first.count; ++j, ++inner) {
      int row = p.vertical_first ? inner : outer;
      read<YUV>(p, f, row, row, p.vertical_first ? outer : inner, pixel);
      for (int c = 0, weight = first.list[j]; c < 3; ++c) line[c] += pixel[c] * weight;
    }
    for (int c = 0; c < 3; ++c) total[c] += to_byte(line[c]) * second.list[1 + i];
  }
  for (int c = 0; c < 3; ++c) colour[c] = to_byte(total[c]);
}

template <bool YUV>
__device__ inline void scale(const Image& p, const Yuv f, int y, int x, int (&colour)[3]) {
  if (p.weights) antialiased<YUV>(p, f, y, x, colour);
  else linear<YUV>(p, f, y, x, colour);
}

extern "C" __global__ void __launch_bounds__(THREADS) run(const __grid_constant__ Arguments a) {
  unsigned index = blockIdx.x * THREADS + threadIdx.x, item = index;
  if (index >= a.count) return;
  int x = a.width.peel(item), y = a.height.peel(item);
  const Image p = a.entries[item].image;

  int colour[3] = {int(a.fill), int(a.fill), int(a.fill)}, fourth[3] = {int(a.fill)};
  if (unsigned(y - p.top) < p.scaled_height && unsigned(x - p.left) < p.scaled_width) {
    if (a.entries[item].yuv.u) scale<true>(p, a.entries[item].yuv, y - p.top, x - p.left, colour);
    else scale<false>(p, Yuv{}, y - p.top, x - p.left, colour);
    fourth[0] = colour[0];
    if (PLANES == 4 && p.column_step == 4 && !a.entries[item].yuv.u) {
      Image last = p;
      last.pixels += p.channel_step < 0 ? 1 : 3;  // `pixels` is red, which is stored first or third
      last.channel_step = 0;
      scale<false>(last, Yuv{}, y - p.top, x - p.left, fourth);
    }
  }

  unsigned plane = a.height.value * a.width.value, pixel = y * a.width.value + x;
#pragma unroll
  for (int c = 0; c < PLANES; ++c) {
    const int own = c < 3 ? c : 2, grey = (colour[0] * 9798 + colour[1] * 19235 + colour[2] * 3735 + 16384) >> 15;  // OpenCV's
    float value = PLANES == 1 ? grey : c == 3 ? fourth[0] : colour[BGR ? 2 - own : own];
    if (PLANAR) static_cast<float*>(a.batch)[(item * PLANES + c) * plane + pixel] = (value / a.divide_by - a.mean[own]) / a.deviation[own];
    else static_cast<unsigned char*>(a.batch)[(item * plane + pixel) * PLANES + c] = value;
  }
}
