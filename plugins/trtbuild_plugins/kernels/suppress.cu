// Exact greedy NMS, with a block for each image. It sorts the candidates, then decodes and judges them a chunk
// at a time, and stops once max_det are kept.
// Defines: BINS, for each side's distance from its anchor, or 0 for boxes that are corners already; LOGITS;
// EXTRAS, the values that an anchor has beside its box; POINT, the values of a keypoint that is still to be
// decoded, or 0; ROTATED, if the last extra is an angle; DIRECT, if keypoints are in strides and angles in radians.

constexpr int CHUNK = 128, WORDS = CHUNK / 32, SHARED_KEYS = 4096, COLUMNS = 6 + EXTRAS;

// What an overlap is computed from: corners or, if rotated, a Gaussian's centre and covariance (xx, xy, yy).
struct alignas(16) Shape {
  float at[5], area;
  unsigned label;
};

struct Candidate {
  float corners[4], angle;
};

__device__ inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }

template <class Visit> __device__ inline void visit_all(const Arguments& a, unsigned image, Visit visit) {
  for (unsigned anchor = threadIdx.x; anchor < a.anchors; anchor += THREADS) visit_candidates(a, image, anchor, visit);
  __syncthreads();
}

// The list overflowed, so find by radix selection a cut that leaves enough and fits, and list again.
__device__ unsigned list_the_best(const Arguments& a, unsigned image) {
  __shared__ unsigned counts[256], listed;
  Key cut = 0;
  unsigned above = 0, total = a.capacity + 1;
  if (threadIdx.x == 0) listed = 0;
  for (int shift = 56; total > a.capacity; shift -= 8) {
    for (unsigned digit = threadIdx.x; digit < 256; digit += THREADS) counts[digit] = 0;
    __syncthreads();
    visit_all(a, image, [&](Key key) {
      if ((key ^ cut) >> shift < 256) atomicAdd(&counts[key >> shift & 255], 1u);
    });
    unsigned digit = 255;
    while (above + counts[digit] < a.most_candidates) above += counts[digit--];
    cut |= Key(digit) << shift, total = above + counts[digit];
    __syncthreads();
  }
  visit_all(a, image, [&](Key key) {
    if (key >= cut) a.keys(image)[atomicAdd(&listed, 1u)] = key;
  });
  return total;
}

// Bitonic, best first. Returns where the sorted keys are.
__device__ const Key* sorted(Key* listed, unsigned count) {
  __shared__ Key few[SHARED_KEYS];
  unsigned size = 1;
  while (size < count) size *= 2;
  Key* keys = size <= SHARED_KEYS ? few : listed;
  for (unsigned i = threadIdx.x; i < size; i += THREADS) keys[i] = i < count ? listed[i] : 0;
  __syncthreads();
  for (unsigned run = 2; run <= size; run *= 2)
    for (unsigned gap = run / 2; gap; gap /= 2) {
      for (unsigned pair = threadIdx.x; pair < size / 2; pair += THREADS) {
        unsigned low = 2 * pair - (pair & (gap - 1));
        Key first = keys[low], second = keys[low + gap];
        if ((first < second) == !(low & run)) keys[low] = second, keys[low + gap] = first;
      }
      __syncthreads();
    }
  return keys;
}

// A side with several bins lies at the mean of its distribution over them.
__device__ inline float side_of(const T* bins) {
  if (BINS <= 1) return widen(bins[0]);
  float peak = widen(bins[0]), total = 0, moment = 0;
  for (int bin = 1; bin < BINS; ++bin) peak = fmaxf(peak, widen(bins[bin]));
  for (int bin = 0; bin < BINS; ++bin) {
    float share = expf(widen(bins[bin]) - peak);
    total += share, moment += share * bin;
  }
  return moment / total;
}

// `corners` holds the four sides. A head rotates a box about its anchor, which also moves the box's centre.
__device__ inline void place(Candidate& box, const float* cell) {
  float* c = box.corners;
  float x = (c[2] - c[0]) / 2, y = (c[3] - c[1]) / 2, shift[2] = {0, 0};
  if (ROTATED) {
    float cos = cosf(box.angle), sin = sinf(box.angle);
    shift[0] = x * cos - y * sin - x, shift[1] = x * sin + y * cos - y;
  }
  for (int i = 0; i < 4; ++i) c[i] = cell[i % 2] + ((i < 2 ? -c[i] : c[i]) + shift[i % 2]) * cell[2];
}

__device__ inline Shape shape_of(const Candidate& box, unsigned label) {
  const float* c = box.corners;
  float width = c[2] - c[0], height = c[3] - c[1];
  if (!ROTATED) return {{c[0], c[1], c[2], c[3], 0}, width * height, label};
  float along = width * width / 12, across = height * height / 12, cos = cosf(box.angle), sin = sinf(box.angle);
  float xx = along * cos * cos + across * sin * sin, xy = (along - across) * cos * sin;
  return {{(c[0] + c[2]) / 2, (c[1] + c[3]) / 2, xx, xy, along + across - xx}, fabsf(width * height) / 12, label};
}

// IoU or, for rotated boxes, ProbIoU.
__device__ inline float overlap(const Shape& p, const Shape& q) {
  // fminf and fmaxf drop a NaN, and a box that has one would then suppress all others.
  if (float areas = p.area + q.area; areas != areas) return 0;
  if (!ROTATED) {
    float width = fminf(p.at[2], q.at[2]) - fmaxf(p.at[0], q.at[0]);
    float height = fminf(p.at[3], q.at[3]) - fmaxf(p.at[1], q.at[1]);
    if (width <= 0 || height <= 0) return 0;
    float shared = __fmul_rn(width, height);
    return shared / fmaxf(p.area + q.area - shared, 1e-12f);
  }
  float x = p.at[0] - q.at[0], y = p.at[1] - q.at[1];
  float xx = (p.at[2] + q.at[2]) / 2, xy = (p.at[3] + q.at[3]) / 2, yy = (p.at[4] + q.at[4]) / 2;
  float determinant = fmaxf(xx * yy - xy * xy, 1e-12f);
  float distance = fmaxf(yy * x * x - 2 * xy * x * y + xx * y * y, 0) / (8 * determinant);
  return 1 - sqrtf(1 - fminf(expf(-distance) * sqrtf(p.area * q.area / determinant), 1));
}

__device__ inline float extra_of(const T* extras, int index, const float* cell) {
  float x = widen(extras[index]);
  if (ROTATED && index == EXTRAS - 1) return DIRECT ? x : (sigmoid(x) - 0.25f) * 3.14159265f;
  if (!POINT) return x;
  unsigned part = index % (POINT ? POINT : 1);
  return part == 2 ? sigmoid(x) : cell[part] + (DIRECT ? x : 2 * x - 0.5f) * cell[2];
}

extern "C" __global__ void __launch_bounds__(THREADS) run(const __grid_constant__ Arguments a) {
  __shared__ Candidate boxes[CHUNK];
  __shared__ Shape shapes[CHUNK];
  __shared__ unsigned beats[CHUNK][WORDS], beaten[WORDS], winners[CHUNK], winner_count;

  const unsigned image = blockIdx.x, thread = threadIdx.x, found = *a.found(image);
  const float iou = a.thresholds[image].iou;
  const bool agnostic = a.thresholds[image].agnostic, suppresses = iou < 1;
  const unsigned max_det = min(a.thresholds[image].max_det, a.most_rows);
  const unsigned listed = found > a.capacity ? list_the_best(a, image) : found;
  const Key* keys = sorted(a.keys(image), listed);
  const unsigned count = min(listed, a.most_candidates);
  Shape* rivals = reinterpret_cast<Shape*>(a.workspace + a.rivals_at) + image * a.most_rivals;
  auto clash = [&](const Shape& p, const Shape& q) { return (agnostic || p.label == q.label) && overlap(p, q) > iou; };

  unsigned kept = 0;
  for (unsigned first = 0; first < count && kept < max_det; first += CHUNK) {
    const unsigned size = min(count - first, unsigned(CHUNK));
    auto anchor_of = [&](unsigned i) { return entry_of(keys[first + i]) / CLASSES; };
    auto extra = [&](unsigned i, int index) {
      return extra_of(a.extras + (image * a.anchors + anchor_of(i)) * EXTRAS, index, a.grid + 3 * anchor_of(i));
    };

    for (unsigned task = thread; task < 4 * size; task += THREADS) {
      unsigned side = (image * a.anchors + anchor_of(task / 4)) * 4 + task % 4;
      boxes[task / 4].corners[task % 4] = side_of(a.boxes + side * (BINS ? BINS : 1));
    }
    if (thread < WORDS) beaten[thread] = 0;
    __syncthreads();
    if (thread < size) {
      if (ROTATED) boxes[thread].angle = extra(thread, EXTRAS - 1);
      if (BINS) place(boxes[thread], a.grid + 3 * anchor_of(thread));
      shapes[thread] = shape_of(boxes[thread], entry_of(keys[first + thread]) % CLASSES);
    }
    __syncthreads();

    // Ultralytics lets a suppressed rotated box suppress others, so there every earlier candidate is a rival.
    if (unsigned i = thread % CHUNK; suppresses && i < size)
      for (unsigned rival = thread / CHUNK; rival < (ROTATED ? first : kept); rival += THREADS / CHUNK)
        if (clash(rivals[rival], shapes[i])) {
          atomicOr(&beaten[i / 32], 1u << i % 32);
          break;
        }
    for (unsigned task = thread; task < CHUNK * WORDS; task += THREADS) {
      unsigned i = task % CHUNK, word = task / CHUNK, bits = 0;
      for (unsigned j = max(32 * word, i + 1); suppresses && j < min(32 * word + 32, size); ++j)
        bits |= unsigned(clash(shapes[i], shapes[j])) << j % 32;
      beats[i][word] = bits;
      if (ROTATED && bits) atomicOr(&beaten[word], bits);
    }
    __syncthreads();

    if (thread == 0) {
      unsigned out[WORDS], won = 0;
      for (int word = 0; word < WORDS; ++word) out[word] = beaten[word];
#pragma unroll
      for (int word = 0; word < WORDS; ++word)
        while (~out[word] && kept + won < max_det) {
          unsigned i = 32 * word + __ffs(~out[word]) - 1;
          if (i >= size) break;
          winners[won++] = i, out[word] |= 1u << i % 32;
          for (int other = 0; other < WORDS; ++other) out[other] |= beats[i][other];
        }
      winner_count = won;
    }
    __syncthreads();

    const unsigned won = winner_count;
    if (ROTATED && thread < size) rivals[first + thread] = shapes[thread];
    if (!ROTATED && thread < won) rivals[kept + thread] = shapes[winners[thread]];
    float* rows = a.rows + ((unsigned long long)image * a.most_rows + kept) * COLUMNS;
    for (unsigned task = thread; task < won * COLUMNS; task += THREADS) {
      unsigned i = winners[task / COLUMNS], column = task % COLUMNS;
      float score = score_of(keys[first + i]);
      rows[task] = column < 4    ? boxes[i].corners[column]
                   : column == 4 ? (LOGITS ? sigmoid(score) : score)
                   : column == 5 ? float(shapes[i].label)
                                 : extra(i, column - 6);
    }
    kept += won;
    __syncthreads();
  }
  if (thread == 0) a.summary[2 * image] = kept, a.summary[2 * image + 1] = found;
}
