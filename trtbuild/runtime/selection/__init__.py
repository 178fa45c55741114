"""From a head's tensors to its detections."""
