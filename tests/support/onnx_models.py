"""ONNX models as other frameworks' exporters write them."""

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper


def model(signature, body, opset=17, **constants):
    """From ONNX's text format. Like `helper.make_model`, it declares the newest IR version."""
    header = f'<ir_version: {onnx.IR_VERSION}, opset_import: ["" : {opset}]>'
    result = onnx.parser.parse_model(f"{header} graph {signature} {{ {body} }}")
    result.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return result


def normal(*shape, dtype=np.float32):
    """The same numbers for the same shape."""
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)
