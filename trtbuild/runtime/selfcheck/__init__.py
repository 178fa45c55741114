"""The check that a bundle passes before it serves on a GPU, and the comparisons that verification shares.

`stages` sends images that need scaling and padding, a JPEG, part of an image on the GPU and two YUV frames, with
thresholds that differ between rows. A JPEG must be within 8 grey levels of Pillow's, and 1 on average; a copy must be
exact; the preprocessed input must be within one grey level; selection must give the CPU's detections and masks.

The engine is held to up to three stored `probes`. A detector's has the reference's best 512 boxes before NMS, because
NMS may keep either of two boxes with nearly equal scores. Each detection must be one of those boxes, each box well
above `conf` must be found or overlapped, and no two detections may overlap above `iou`. Median errors are held to the
limits, and a single detection to three times the limit. A head plan is also held to 1,024 class logits.

A probe is kept only if the build itself answered it within half of each limit, with TF32's rounding where the plan
may run so. None is kept when every output depends on a ranking or a comparison. A quantised ONNX file's probes keep
their slack, and only the error beyond it counts.
"""
