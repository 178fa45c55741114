"""INT8 and FP8: the request, the scales, the layers to leave in FP16, and where Q/DQ pairs go."""
