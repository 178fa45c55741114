"""INT8 and FP8: the request, the scales, and the layers to leave in FP16. `passes.qdq` applies the result."""
