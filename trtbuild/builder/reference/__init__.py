"""The truth that builds are checked against, on the CPU: torch meanings, the network read back, ONNX Runtime."""
