"""A small tensor runtime: eager and graph execution, gradients, DLPack and devices."""

from modfs.runtime.context import Context, device
from modfs.runtime.dlpack import from_dlpack
from modfs.runtime.foreign import wrap
from modfs.runtime.functions import Function
from modfs.runtime.gradient_check import check_gradient
from modfs.runtime.graph import Graph, Node, Symbol
from modfs.runtime.inference import infer
from modfs.runtime.libraries import load_library
from modfs.runtime.op import Example, Op
from modfs.runtime.ops import state as _state  # noqa: F401
from modfs.runtime.saving import restore, save
from modfs.runtime.session import Session
from modfs.runtime.specs import Spec
from modfs.runtime.tape import Tape
from modfs.runtime.tensors import Tensor, Variable, maybe_move, move, tensor
from modfs.runtime.tracing import function

__all__ = [
    "Context",
    "Example",
    "Function",
    "Graph",
    "Node",
    "Op",
    "Session",
    "Spec",
    "Symbol",
    "Tape",
    "Tensor",
    "Variable",
    "check_gradient",
    "device",
    "from_dlpack",
    "function",
    "infer",
    "load_library",
    "maybe_move",
    "move",
    "restore",
    "save",
    "tensor",
    "wrap",
]
