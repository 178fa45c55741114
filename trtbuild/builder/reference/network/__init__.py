"""TensorRT's own network, read back and evaluated with torch."""
