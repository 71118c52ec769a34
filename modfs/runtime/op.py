"""An op is one row of one table."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, ParamSpec

from modfs.errors import AlreadyExists, Error, Internal, InvalidArgument, ResourceExhausted
from modfs.runtime.specs import Spec

_MOST_CACHED_SPECS = 1024
_Fields = ParamSpec("_Fields")


class Example(NamedTuple):
    """Inputs, as NumPy arrays, and attributes on which an op works. The tests walk these."""

    inputs: Sequence[Any]
    attrs: Mapping[str, Any] = {}


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """Call it as `op(*inputs, **attrs)`. Attributes are hashable values, such as tuples."""

    name: str
    kernel: Callable[..., Any] | None
    """`(xp, *arrays, **attrs)`, where `xp` is NumPy or a namespace like it.

    It changes no input, and returns a new array or a view of an input.
    """
    shape_rule: Callable[..., Any]
    """`(*specs, **attrs)` gives the result's `Spec`, or raises `ValueError` with the reason."""
    gradient: Callable[..., Sequence[Any]] | None = None
    """`(grad, result, *inputs, **attrs)` gives a gradient or None for each input, by using ops."""
    examples: Sequence[Example] = ()
    constants: tuple[str, ...] = ()
    """The last inputs are integer vectors, which the kernel and the shape rule get by these names.

    They get tuples. In a graph, the rule gets None for an element, or a tuple, that is not known.
    """
    in_place: bool = False
    """The kernel also takes `out=`, an input that has the result's spec and may be overwritten."""
    variable: Literal["read", "assign", "update"] | None = None
    """The first input is a variable. An update's kernel computes its new value from its old."""
    expand: Callable[..., tuple[Any, ...]] | None = None
    """In place of a kernel: `(*values, **attrs)` runs other ops on the host.

    Such an op takes variables unread, and it and its shape rule give tuples.
    """
    _: KW_ONLY
    composite: bool = False
    stops_gradient: bool = False
    transfers: bool = False
    shape_only: bool = False
    returns_input: bool = False
    scatters: bool = False
    _specs: dict[Any, Any] = field(default_factory=dict, init=False)
    # Set by the dispatcher, which is built on tensors, whose operators are built on this class.
    _apply: ClassVar[Callable[[Op, Sequence[Any], Mapping[str, Any]], Any]]

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __call__(self, *inputs: Any, **attrs: Any) -> Any:
        return Op._apply(self, inputs, attrs)

    def infer(self, specs: tuple[Spec, ...], attrs: Mapping[str, Any]) -> Any:
        """Check the inputs and attributes, and return the spec of the result."""
        try:
            return self._specs[(specs, *attrs.items()) if attrs else specs]
        except KeyError:
            pass
        except TypeError:
            raise self.refusal(specs, attrs, "attributes must be hashable") from None
        try:
            result = self.shape_rule(*specs, **attrs)
        except (TypeError, ValueError) as error:
            raise self.refusal(specs, attrs, error) from error
        if self.kernel is not None:  # Other ops' attributes are objects that must not be kept.
            if len(self._specs) >= _MOST_CACHED_SPECS:
                self._specs.clear()
            self._specs[(specs, *attrs.items()) if attrs else specs] = result
        return result

    def refusal(
        self,
        specs: Sequence[Spec],
        attrs: Mapping[str, Any],
        reason: object,
        kind: type[Error] = InvalidArgument,
    ) -> Error:
        """Return an error that names this op and what it was given."""
        given = [*map(str, specs), *(f"{name}={value!s:.60}" for name, value in attrs.items())]
        return kind(f"{self.name}({', '.join(given)}): {reason}")


def error_class(error: Exception) -> type[Error]:
    """Return the class of modfs's error that stands for what a kernel raised."""
    if isinstance(error, MemoryError):
        return ResourceExhausted
    return InvalidArgument if isinstance(error, ValueError | IndexError) else Internal


OPS: dict[str, Op] = {}


def definer(make: Callable[_Fields, Op]) -> Callable[_Fields, Op]:
    """Return what takes the fields of an op, makes it and adds it to the table."""

    def define(*args: _Fields.args, **kwargs: _Fields.kwargs) -> Op:
        op = make(*args, **kwargs)
        if OPS.setdefault(op.name, op) is not op:
            raise AlreadyExists(f"there is an op named {op.name} already")
        return op

    return define


define = definer(Op)
