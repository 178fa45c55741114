"""The table of head formats: the layouts of an ONNX model's outputs that the option `head` names."""

from trtbuild.core.heads.classifier import Classifier
from trtbuild.core.heads.detr import Detr, RtDetr
from trtbuild.core.heads.direct import Direct
from trtbuild.core.heads.format import HeadFormat
from trtbuild.core.heads.yolo import Yolo, YoloSegment, Yolov5, Yolox
from trtbuild.core.tasks import TASKS

HEAD_FORMATS: dict[str, HeadFormat] = {
    head.name: head for head in (Classifier(), Yolo(), YoloSegment(), Yolov5(), Yolox(), Detr(), RtDetr())
}
HEAD_FORMATS |= {name: Direct(task) for name, task in TASKS.items() if task.layout}
