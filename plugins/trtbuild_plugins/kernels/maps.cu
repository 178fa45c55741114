// Scales a model's map to part of its image, one pixel for each thread. T is the map's dtype.
// Defines: LABEL_BYTES, of each pixel's best channel, or 0 to keep the only channel's value.

struct Tap { int cell; float weight; };

#if LABEL_BYTES == 0
using Pixel = float;
#elif LABEL_BYTES == 1
using Pixel = unsigned char;
#else
using Pixel = unsigned short;
#endif

struct Arguments {
  const T* maps;    // [batch, channels, map_height, map_width]
  const Tap* taps;  // [height, row_taps], and then [width, column_taps]
  Pixel* pixels;    // [height, width]
  unsigned image, channels, map_height, map_width, height, width, row_taps, column_taps;
};

extern "C" __global__ void __launch_bounds__(THREADS) run(const __grid_constant__ Arguments a) {
  const unsigned pixel = blockIdx.x * THREADS + threadIdx.x, plane = a.map_height * a.map_width;
  if (pixel >= a.height * a.width) return;
  const Tap* rows = a.taps + pixel / a.width * a.row_taps;
  const Tap* columns = a.taps + a.height * a.row_taps + pixel % a.width * a.column_taps;
  const T* from = a.maps + 1ULL * a.image * a.channels * plane;
  float best = 0;
  unsigned label = 0;
  for (unsigned channel = 0; channel < a.channels; ++channel, from += plane) {
    float value = 0;
    for (unsigned j = 0; j < a.column_taps; ++j) {
      const Tap column = columns[j];
      float sum = 0;
      for (unsigned i = 0; i < a.row_taps; ++i)
        sum += rows[i].weight * widen(from[rows[i].cell * a.map_width + column.cell]);
      value += column.weight * sum;
    }
    if (channel == 0 || value > best) best = value, label = channel;
  }
  a.pixels[pixel] = LABEL_BYTES == 0 ? Pixel(best) : Pixel(a.channels > 1 ? label : best > 0);
}
