"""Reading a pickle as a description of objects, none of which is made.

Python's unpickler is unsafe even with every class replaced: a few bytes make it allocate
gigabytes for its memo, or hash a tuple for ever. Here nothing is imported, called or hashed, and
no step costs more than the bytes that spell it.
"""

from __future__ import annotations

import io
import pickletools
from collections.abc import Callable
from typing import Any

_RENAMED = {"__builtin__": "builtins", "copy_reg": "copyreg"}


class Global:
    """A class or function, by its name alone."""

    __slots__ = ("name",)

    def __init__(self, module: str, name: str) -> None:
        self.name = f"{_RENAMED.get(module, module)!s:.200}.{name:.200}"


class Call:
    """What calling `name` would give, and all that the pickle then does to that."""

    __slots__ = ("args", "items", "name", "pairs", "state")

    def __init__(self, name: str, args: tuple[Any, ...] = ()) -> None:
        self.name, self.args = name, args
        self.state: Any = None
        self.items: list[Any] = []
        self.pairs: list[Any] = []
        """Keys and values by turns."""

    def entries(self) -> zip[tuple[Any, Any]]:
        return zip(self.pairs[::2], self.pairs[1::2], strict=True)


DICT = "builtins.dict"


def unpickle(stream: io.BytesIO, persistent: Callable[[Any], Any] | None = None) -> Any:
    """Return the next pickle: numbers, text, bytes, lists and tuples, `Global` and `Call`.

    Raises:
        EOFError: The stream ends inside the pickle.
        ValueError: The pickle is malformed.
    """
    machine, read = _Machine(persistent), stream.read
    try:
        while (code := read(1)) != b".":
            parse, step = _STEPS[code]
            step(machine, parse and parse(stream))
        (value,) = machine.stack
    except (LookupError, OverflowError, TypeError, ValueError, Warning) as error:
        at = stream.tell()
        if code != b"." and not read(1):
            raise EOFError("the pickle is cut short") from None
        raise ValueError(f"the pickle is malformed near its byte {at}: {error!s:.80}") from None
    return value


def fields(value: Any) -> dict[str, Any]:
    """Return a pickled dict whose keys are all text, or raise `ValueError`."""
    if type(value) is not Call or any(type(key) is not str for key in value.pairs[::2]):
        raise ValueError("a dict of names was expected")
    return dict(value.entries())


def integers(value: Any) -> tuple[int, ...]:
    """Return a pickled shape, strides or offsets, or raise `ValueError`."""
    if type(value) is Call and value.name == "torch.Size":
        (value,) = value.args
    if type(value) not in (tuple, list) or len(value) > 64:
        raise ValueError("a shape was expected")
    return tuple(map(count, value))


def count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise ValueError("a size or offset was expected")
    return value


class _Machine:
    def __init__(self, persistent: Callable[[Any], Any] | None) -> None:
        self.stack: list[Any] = []
        self._below: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._persistent = persistent

    def push(self, value: Any) -> None:
        self.stack.append(value)

    def mark(self, _: None) -> None:
        self._below.append(self.stack)
        self.stack = []

    def marked(self) -> list[Any]:
        values, self.stack = self.stack, self._below.pop()
        return values

    def top(self, number: int) -> list[Any]:
        if len(self.stack) < number:
            raise ValueError("the stack is too short")
        values = self.stack[-number:]
        del self.stack[-number:]
        return values

    def put(self, index: int | None) -> None:
        self._memo[len(self._memo) if index is None else count(index)] = self.stack[-1]

    def get(self, index: int) -> None:
        self.stack.append(self._memo[index])

    def extend(self, values: list[Any]) -> None:
        target = self.stack[-1]
        if type(target) not in (list, Call):
            raise ValueError("it appends to what holds no items")
        (target if type(target) is list else target.items).extend(values)

    def update(self, pairs: list[Any]) -> None:
        if type(self.stack[-1]) is not Call or len(pairs) % 2:
            raise ValueError("it sets keys of what has none")
        self.stack[-1].pairs += pairs

    def make_dict(self, pairs: list[Any]) -> None:
        self.push(Call(DICT))
        self.update(pairs)

    def name(self, module: Any, name: Any) -> None:
        if type(module) is not str or type(name) is not str:
            raise ValueError("a name is not text")
        self.push(Global(module, name))

    def call(self, function: Any, args: Any, *_: Any) -> None:
        if type(args) is not tuple or type(function) not in (Global, Call):
            raise ValueError("it calls what is no function")
        name = function.name
        if name == "builtins.getattr":  # How a class's method is pickled.
            match function:
                case Call(args=(Global(name=owner), str(method))):
                    name = f"{owner}.{method:.200}"
        elif name == "copyreg._reconstructor":  # How an object was, before protocol 2.
            match args:
                case (Global(name=cls), _, None):
                    name, args = cls, ()
        self.push(Call(name, args))

    def instance(self, function: Any, *args: Any) -> None:
        self.call(function, args)

    def build(self, _: None) -> None:
        state = self.stack.pop()
        if type(self.stack[-1]) is not Call:
            raise ValueError("it sets the state of what has none")
        self.stack[-1].state = state

    def refer(self, identity: Any) -> None:
        if self._persistent is None:
            raise ValueError("it refers to an object outside itself")
        self.push(self._persistent(identity))


def _old_text(latin: str) -> str | bytes:
    """Python 2's strings are bytes, and PyTorch reads them as UTF-8."""
    data = latin.encode("latin-1")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _two_lines(stream: io.BytesIO) -> list[str]:
    return [stream.readline()[:-1].decode() for _ in range(2)]


_ACTIONS: dict[str, Callable[[_Machine, Any], object]] = {
    "INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT": _Machine.push,
    "UNICODE SHORT_BINUNICODE BINUNICODE BINUNICODE8": _Machine.push,
    "SHORT_BINBYTES BINBYTES BINBYTES8": _Machine.push,
    "STRING SHORT_BINSTRING BINSTRING": lambda m, text: m.push(_old_text(text)),
    "BYTEARRAY8": lambda m, data: m.push(Call("builtins.bytearray", (bytes(data),))),
    "NONE": _Machine.push,
    "NEWTRUE": lambda m, _: m.push(True),
    "NEWFALSE": lambda m, _: m.push(False),
    "EMPTY_LIST": lambda m, _: m.push([]),
    "EMPTY_TUPLE": lambda m, _: m.push(()),
    "EMPTY_DICT": lambda m, _: m.push(Call(DICT)),
    "EMPTY_SET": lambda m, _: m.push(Call("builtins.set")),
    "LIST": lambda m, _: m.push(m.marked()),
    "TUPLE": lambda m, _: m.push(tuple(m.marked())),
    "TUPLE1": lambda m, _: m.push((m.stack.pop(),)),
    "TUPLE2": lambda m, _: m.push(tuple(m.top(2))),
    "TUPLE3": lambda m, _: m.push(tuple(m.top(3))),
    "DICT": lambda m, _: m.make_dict(m.marked()),
    "FROZENSET": lambda m, _: m.push(Call("builtins.frozenset", (m.marked(),))),
    "APPEND": lambda m, _: m.extend(m.top(1)),
    "APPENDS ADDITEMS": lambda m, _: m.extend(m.marked()),
    "SETITEM": lambda m, _: m.update(m.top(2)),
    "SETITEMS": lambda m, _: m.update(m.marked()),
    "MARK": _Machine.mark,
    "POP": lambda m, _: m.stack.pop() if m.stack else m.marked(),
    "POP_MARK": lambda m, _: m.marked(),
    "DUP": lambda m, _: m.push(m.stack[-1]),
    "PUT BINPUT LONG_BINPUT MEMOIZE": _Machine.put,
    "GET BINGET LONG_BINGET": _Machine.get,
    "GLOBAL": lambda m, lines: m.name(*lines),
    "STACK_GLOBAL": lambda m, _: m.name(*m.top(2)),
    "EXT1 EXT2 EXT4": lambda m, code: m.name("copyreg", f"extension {code}"),
    "REDUCE NEWOBJ": lambda m, _: m.call(*m.top(2)),
    "NEWOBJ_EX": lambda m, _: m.call(*m.top(3)),
    "INST": lambda m, lines: m.instance(Global(*lines), *m.marked()),
    "OBJ": lambda m, _: m.instance(*m.marked()),
    "BUILD": _Machine.build,
    "PERSID": _Machine.refer,
    "BINPERSID": lambda m, _: m.refer(m.stack.pop()),
    "PROTO FRAME READONLY_BUFFER": lambda m, _: None,
}
_OPCODES = {opcode.name: opcode for opcode in pickletools.opcodes}


def _parser(name: str) -> Callable[[io.BytesIO], Any] | None:
    argument = _OPCODES[name].arg
    return _two_lines if name in ("GLOBAL", "INST") else argument.reader if argument else None


_STEPS = {
    _OPCODES[name].code.encode("latin-1"): (_parser(name), action)
    for names, action in _ACTIONS.items()
    for name in names.split()
}
