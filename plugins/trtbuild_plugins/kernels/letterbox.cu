// Scales differently sized RGB pictures into one batch: bilinear, centred, normalised, in the engine's layout.
// A thread makes one pixel. Defines: PICTURES, the most in one launch; PLANAR, for float NCHW in place of
// uint8 NHWC; BGR.

struct Picture {
  int origin, row_step, column_step;  // in bytes. Signed steps express every EXIF orientation.
  int height, width;
  int top, left, scaled_height, scaled_width;
};

struct Arguments {
  const unsigned char* pixels[PICTURES];
  void* batch;
  unsigned first, count, fill;
  float divide_by, mean[3], deviation[3];  // by plane
  Divisor width, height;
  Picture pictures[PICTURES];
};

struct Taps { int near, far; float weight; };

// Pixel centres line up, as in OpenCV. Integers keep the position exact on pictures of any size.
__device__ inline Taps taps(int position, int scaled, int size) {
  long long numerator = max((2LL * position + 1) * size - scaled, 0LL);
  int near = numerator / (2 * scaled);
  return {near, min(near + 1, size - 1), float(numerator - 2LL * scaled * near) / (2 * scaled)};
}

extern "C" __global__ void __launch_bounds__(THREADS) run(const __grid_constant__ Arguments a) {
  unsigned index = blockIdx.x * THREADS + threadIdx.x, item = index;
  if (index >= a.count) return;
  int x = a.width.peel(item), y = a.height.peel(item);
  const Picture& p = a.pictures[item];

  float colour[3] = {float(a.fill), float(a.fill), float(a.fill)};
  if (unsigned(y - p.top) < p.scaled_height && unsigned(x - p.left) < p.scaled_width) {
    Taps row = taps(y - p.top, p.scaled_height, p.height), column = taps(x - p.left, p.scaled_width, p.width);
    for (int c = 0; c < 3; ++c) {
      auto across = [&](int line) {
        const unsigned char* start = a.pixels[item] + p.origin + line * p.row_step + c;
        float near = start[column.near * p.column_step], far = start[column.far * p.column_step];
        return near + (far - near) * column.weight;
      };
      float upper = across(row.near), lower = across(row.far);
      colour[BGR ? 2 - c : c] = floorf(upper + (lower - upper) * row.weight + 0.5f);
    }
  }

  unsigned plane = a.height.value * a.width.value, pixel = y * a.width.value + x, slot = a.first + item;
  for (int c = 0; c < 3; ++c)
    if (PLANAR)
      static_cast<float*>(a.batch)[(slot * 3 + c) * plane + pixel] = (colour[c] / a.divide_by - a.mean[c]) / a.deviation[c];
    else static_cast<unsigned char*>(a.batch)[(slot * plane + pixel) * 3 + c] = colour[c];
}
