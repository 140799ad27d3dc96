"""Appending nodes and constants to an ONNX graph."""

from typing import Any

import numpy as np
import onnx_ir as ir


class GraphBuilder:
    """Appends nodes to `graph`. An input that is not a value becomes a constant: int64, or else `float_dtype`."""

    def __init__(self, graph: ir.Graph, float_dtype: type[np.floating] = np.float32) -> None:
        self.graph = graph
        self.float_dtype = float_dtype

    def add_node(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [x if x is None or isinstance(x, ir.Value) else self.add_constant(x) for x in inputs]
        node = ir.node(op_type, values, attributes)
        self.graph.append(node)
        return node.outputs[0]

    def add_constant(self, value: Any, float_dtype: type[np.floating] | None = None) -> ir.Value:
        array = np.asarray(value)
        dtype = (float_dtype or self.float_dtype) if array.dtype.kind == "f" else np.int64
        tensor = ir.tensor(array.astype(dtype, order="C"))
        constant = ir.val(f"constant_{len(self.graph.initializers)}", const_value=tensor)
        self.graph.register_initializer(constant)
        return constant
