"""A small tensor runtime: eager and graph execution, gradients, DLPack and devices.

The functions that compute, such as `add` and `matmul`, take tensors, variables, symbols, arrays and
Python's numbers. Each gives a tensor, or a symbol inside a graph's `with` block. Any of them can
also raise what `Op.__call__` lists. The errors are those of `modfs.errors`.
"""

from modfs.runtime.devices.base import Device
from modfs.runtime.devices.plugins import load_device_plugin
from modfs.runtime.dlpack import from_dlpack, wrap
from modfs.runtime.execution.context import Context, device
from modfs.runtime.generator import Generator
from modfs.runtime.gradients.check import check_gradient
from modfs.runtime.gradients.tape import Tape
from modfs.runtime.graphs.functions import Function
from modfs.runtime.graphs.graph import Graph, Node, Symbol
from modfs.runtime.graphs.inference import infer
from modfs.runtime.graphs.session import Session
from modfs.runtime.graphs.tracing import function
from modfs.runtime.op import Example, Op
from modfs.runtime.ops import state as _state  # noqa: F401
from modfs.runtime.ops.building import arange, ones, pad, split, stack, zeros
from modfs.runtime.ops.elementwise import absolute as abs
from modfs.runtime.ops.elementwise import (
    add,
    cast,
    clip,
    cos,
    divide,
    equal,
    erf,
    exp,
    greater,
    greater_equal,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    logical_and,
    logical_not,
    logical_or,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    power,
    relu,
    sigmoid,
    sin,
    sqrt,
    stop_gradient,
    subtract,
    tanh,
    where,
)
from modfs.runtime.ops.indexing import gather, take_along_axis
from modfs.runtime.ops.libraries import load_library
from modfs.runtime.ops.matmul import matmul
from modfs.runtime.ops.reductions import (
    argmax,
    cross_entropy,
    cumsum,
    log_softmax,
    max,
    mean,
    min,
    softmax,
    sum,
)
from modfs.runtime.ops.shapes import (
    broadcast_to,
    concat,
    ones_like,
    reshape,
    shape,
    transpose,
    zeros_like,
)
from modfs.runtime.parallel.device import ParallelDevice
from modfs.runtime.saving import restore, save
from modfs.runtime.specs import Spec
from modfs.runtime.tensors import Tensor, Variable, maybe_move, move, tensor

__all__ = [
    "Context",
    "Device",
    "Example",
    "Function",
    "Generator",
    "Graph",
    "Node",
    "Op",
    "ParallelDevice",
    "Session",
    "Spec",
    "Symbol",
    "Tape",
    "Tensor",
    "Variable",
    "abs",
    "add",
    "arange",
    "argmax",
    "broadcast_to",
    "cast",
    "check_gradient",
    "clip",
    "concat",
    "cos",
    "cross_entropy",
    "cumsum",
    "device",
    "divide",
    "equal",
    "erf",
    "exp",
    "from_dlpack",
    "function",
    "gather",
    "greater",
    "greater_equal",
    "infer",
    "isnan",
    "less",
    "less_equal",
    "load_device_plugin",
    "load_library",
    "log",
    "log1p",
    "log_softmax",
    "logical_and",
    "logical_not",
    "logical_or",
    "matmul",
    "max",
    "maximum",
    "maybe_move",
    "mean",
    "min",
    "minimum",
    "move",
    "multiply",
    "negative",
    "not_equal",
    "ones",
    "ones_like",
    "pad",
    "power",
    "relu",
    "reshape",
    "restore",
    "save",
    "shape",
    "sigmoid",
    "sin",
    "softmax",
    "split",
    "sqrt",
    "stack",
    "stop_gradient",
    "subtract",
    "sum",
    "take_along_axis",
    "tanh",
    "tensor",
    "transpose",
    "where",
    "wrap",
    "zeros",
    "zeros_like",
]
