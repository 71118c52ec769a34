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
    """A call on which an op works. The conformance suite tries it on every device.

    Args:
        inputs: NumPy arrays. Those of float64 are tried in other dtypes too.
        attrs: The attributes.
    """

    inputs: Sequence[Any]
    attrs: Mapping[str, Any] = {}


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """An operation: how to compute it, how to infer its result's spec, and its gradient.

    Call it as `op(*inputs, **attrs)`. Making one checks nothing; `rt.load_library` does.

    Args:
        name: What errors, stored graphs and remote workers know it by.
        kernel: `(xp, *arrays, **attrs)`, where `xp` is NumPy or a namespace like it. It changes no
            input, and returns a new array or a view of an input. None if there is an `expand`.
        shape_rule: `(*specs, **attrs)` gives the result's `Spec`, or raises `ValueError` with the
            reason.
        gradient: `(grad, result, *inputs, **attrs)` uses ops to give a list with an item for each
            input: a gradient, None, or a function of no arguments that returns either.
        examples: Calls on which it works.
        constants: The last inputs are integer vectors, which the kernel and the shape rule get as
            tuples by these names. In a graph, the rule gets None for an element, or a tuple, that
            is not known.
        in_place: The kernel also takes `out=`, an input that has the result's spec and may be
            overwritten.
        variable: The first input is a variable, which the op reads, assigns or updates. An update's
            kernel computes the new value from the old.
        expand: In place of a kernel: `(*values, **attrs)` runs on the host, and may call other ops.
            Such an op takes variables unread, and it and its shape rule give tuples.
        composite: Its `expand` does nothing but call other ops, so it works on symbols too. Then
            jit compiles those ops, and a device may get them in one subgraph with their neighbours.
        stops_gradient: A tape takes the result for a constant. Without this, asking for a gradient
            through an op that has none raises `Unimplemented`.
        transfers: The op is a way to ask for a copy to the device where it runs. No placement
            policy refuses, warns of or diverts it.
        shape_only: The result depends only on the dtypes and shapes of the inputs. Where it decides
            a shape, jit need not compile again for each new value of theirs.
        returns_input: The kernel returns its last input as it is, so a device may skip it.
        scatters: The kernel adds into chosen elements, with `xp.add.at`. A device that can do that
            only for floats runs other dtypes on the host.
        refuses: For a kernel that raises because of its inputs' contents: `(xp, *arrays, **attrs)`
            gives booleans, of which one is true if it would. XLA cannot raise, so jit computes
            these too. A function runs such an op even if nothing uses its result.
    """

    name: str
    kernel: Callable[..., Any] | None
    shape_rule: Callable[..., Any]
    gradient: Callable[..., Sequence[Any]] | None = None
    examples: Sequence[Example] = ()
    constants: tuple[str, ...] = ()
    in_place: bool = False
    variable: Literal["read", "assign", "update"] | None = None
    expand: Callable[..., tuple[Any, ...]] | None = None
    _: KW_ONLY
    composite: bool = False
    stops_gradient: bool = False
    transfers: bool = False
    shape_only: bool = False
    returns_input: bool = False
    scatters: bool = False
    refuses: Callable[..., Any] | None = None
    _specs: dict[Any, Any] = field(default_factory=dict, init=False)
    # Set by the dispatcher, which is built on tensors, whose operators are built on this class.
    _apply: ClassVar[Callable[[Op, Sequence[Any], Mapping[str, Any]], Any]]

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __call__(self, *inputs: Any, **attrs: Any) -> Any:
        """Run the op, or add it to the graph that is being built.

        In an asynchronous context, a kernel's failure is raised where its result is used.

        Args:
            *inputs: Tensors, variables, symbols, arrays, or Python's numbers and lists.
            **attrs: Hashable values, such as tuples.

        Raises:
            InvalidArgument: The shape rule refuses the call, the kernel raises `ValueError` or
                `IndexError`, a symbol is used outside its graph's block, or placement is explicit
                and an input is on another device.
            Unimplemented: The device has no kernel for the op.
            FailedPrecondition: An input was given up by `rt.move`.
            ResourceExhausted: The kernel ran out of memory.
            Internal: The kernel failed in another way, or its result is not what the shape rule
                said.
        """
        return Op._apply(self, inputs, attrs)

    def infer(self, specs: tuple[Spec, ...], attrs: Mapping[str, Any]) -> Any:
        """Check a call, and return the spec of its result, or a tuple of specs if it expands.

        Args:
            specs: Those of the inputs, apart from the `constants`.
            attrs: The attributes, and the `constants` by their names.

        Raises:
            InvalidArgument: The shape rule refuses them, or an attribute is not hashable.
        """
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
        """Return, for the caller to raise, an error that names this op and what it was given.

        Args:
            specs: Those of the inputs.
            attrs: The attributes.
            reason: What is wrong, as text or as an exception.
            kind: The class of the error.
        """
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
