"""Small ONNX models, written in ONNX's text syntax."""

import numpy as np
import onnx
import onnx.parser

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "w": RANDOM.normal(size=(4, 3, 3, 3)).astype(np.float32),
    "m": RANDOM.normal(size=(4, 5)).astype(np.float32),
}
CNN = """(float[n,3,height,width] x) => (float[1,4,4,4] maps, float[n,5] scores) {
    c = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w)
    maps = Relu(c)
    pooled = ReduceMean<axes=[2,3], keepdims=0>(maps)
    scores = MatMul(pooled, m)
}"""


def model(text, opset=17, **weights):
    header = f'<ir_version: 8, opset_import: ["": {opset}, "custom": 1]> net '
    made = onnx.parser.parse_model(header + text)
    used = {name for node in made.graph.node for name in node.input}
    for name, array in (WEIGHTS | weights).items():
        if name in used:
            made.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return made


def draw(*shape):
    return np.random.default_rng(1).random(shape, np.float32)
