// What the two selection kernels share. T is the dtype of the head's tensors, and V divides CLASSES.
// Defines: CLASSES; and those that suppress.cu lists.

using Key = unsigned long long;  // a higher key is a better score or, among equals, an earlier anchor and class

// One image's thresholds. They are data, so that requests that differ can share a batch and a CUDA graph.
struct Thresholds {
  float score, iou;  // score is in the head's own units: a logit or a probability
  unsigned max_det, agnostic, multi_label;
  unsigned wanted[(CLASSES + 31) / 32];  // a bit for each class
};

struct Arguments {
  const T *boxes, *scores;  // [batch, anchors, 4 * max(BINS, 1)] and [batch, anchors, CLASSES]
  const float* grid;        // [anchors, 3]: x, y and stride
  const T* extras;          // [batch, anchors, EXTRAS]
  const Thresholds* thresholds;
  unsigned* summary;  // [batch, 2]: how many were kept, and how many candidates there were
  float* rows;        // [batch, most_rows, 6 + EXTRAS]: corners, score, label and extras
  char* workspace;    // [batch] counts, then [batch, capacity] keys, then [batch, most_rivals] shapes
  unsigned anchors, most_rows, most_candidates, capacity, most_rivals, keys_at, rivals_at;

  __device__ unsigned* found(unsigned image) const { return reinterpret_cast<unsigned*>(workspace) + image; }
  __device__ Key* keys(unsigned image) const { return reinterpret_cast<Key*>(workspace + keys_at) + image * capacity; }
};

__device__ inline Key key_of(float score, unsigned entry) {
  unsigned bits = __float_as_uint(score + 0.0f);  // the sum makes -0 equal to 0
  return Key(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~entry;
}
__device__ inline unsigned entry_of(Key key) { return ~unsigned(key); }
__device__ inline float score_of(Key key) {
  unsigned bits = key >> 32;
  return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits);
}

// Calls `visit(key)` for each of one anchor's candidates.
template <class Visit>
__device__ inline void visit_candidates(const Arguments& a, unsigned image, unsigned anchor, Visit visit) {
  const Thresholds& own = a.thresholds[image];
  const T* scores = a.scores + (image * a.anchors + anchor) * CLASSES;
  auto offer = [&](float score, unsigned label) {
    if (own.wanted[label / 32] >> label % 32 & 1) visit(key_of(score, anchor * CLASSES + label));
  };
  float threshold = own.score, best = threshold;
  unsigned best_label = CLASSES;
  for (unsigned first = 0; first < CLASSES; first += V) {
    Vector part = load(scores + first);
    for (int i = 0; i < V; ++i)
      if (float score = widen(part.at[i]); score > best) best = score, best_label = first + i;
  }
  if (best_label == CLASSES) return;
  // As in Ultralytics, an anchor whose best class is not wanted does not fall back to its second best.
  if (!own.multi_label) return offer(best, best_label);
  for (unsigned label = 0; label < CLASSES; ++label)
    if (float score = widen(scores[label]); score > threshold) offer(score, label);
}
