"""What a TensorRT network means, read from its own layers and evaluated on the CPU."""
