"""Run a plan with TensorRT."""
