"""Random programs over floats, with their gradients."""

import math

import numpy as np
import torch

from modfs import runtime as rt
from tests.runtime.differential.steps import INTEGERS, KINDS

EDGES = [0.0, -0.0, 1.0, -1.0, 1.0, np.inf, -np.inf, np.nan, 300.0, -1e10]


class Program:
    """Inputs and steps, which a seed decides.

    With `edges`, the floats include ties, zeros, infinities and NaNs, and a step may be one that
    raises. That step is the last, and `error` matches its message.
    """

    def __init__(self, seed, edges, length=12):
        self.random = np.random.default_rng([seed, edges])
        self.edges, self.error = edges, None
        self.inputs, self.fed_floats, self.kinds = {}, [], []
        self._values, self._steps = [], {}
        a, b, c = self.random.integers(2, 5, 3).tolist()
        for shape in (a, b, c), (b, c), (b, 1), (c,), ():
            self.feed(self.floats(shape))
        while len(self._steps) < length and not self.error:
            kind = self.choose(KINDS)
            ours, theirs, operands = kind(self)
            self.kinds.append(kind.__name__)
            self._steps[len(self._values)] = ours, theirs, operands
            if not self.error:
                self._values.append(theirs(*(self._values[i] for i in operands)))

    def ours(self, *inputs):
        """Return each step's value, then the gradient of a sum of them for each input of floats."""
        values = dict(zip(self.inputs, inputs, strict=True))
        sources = [values[i] for i in self.fed_floats]
        with rt.Tape() as tape:
            tape.watch(*sources)
            results = self._run(values, 0)
            loss = self._loss(rt, [*sources, *results])
        return [*results, *tape.gradient(loss, sources)]

    def theirs(self):
        values = {i: torch.tensor(x) for i, x in self.inputs.items()}
        sources = [values[i].requires_grad_() for i in self.fed_floats]
        results = self._run(values, 1)
        grads = torch.autograd.grad(self._loss(torch, [*sources, *results]), sources)
        return [x.detach().numpy() for x in (*results, *grads)]

    def _run(self, values, side):
        for position, step in self._steps.items():
            values[position] = step[side](*(values[i] for i in step[2]))
        return [values[position] for position in self._steps]

    @staticmethod
    def _loss(lib, values):
        """Weigh each element differently, or a gradient that is in the wrong place would pass."""
        flat = lib.concat([lib.reshape(x, (-1,)) for x in values])
        return lib.sum(flat * lib.sin(lib.cumsum(lib.ones_like(flat), 0)))

    # What the kinds of step use.

    def choose(self, options):
        return options[self.random.integers(len(options))]

    def shape(self, position):
        return tuple(self._values[position].shape)

    def pick(self, admits=lambda shape: True):
        """Return the position of some floats, most often recent ones, or None if none will do."""
        found = [
            position
            for position, x in enumerate(self._values)
            if x.is_floating_point() and admits(self.shape(position)) and self._is_tame(x)
        ]
        return self.choose(found + found[-3:] * 3) if found else None

    def _is_tame(self, x):
        """Whether it is small, and rounding in it cannot grow beyond a comparison's tolerance."""
        is_fed = any(x is self._values[position] for position in self.fed_floats)
        return is_fed or (x.numel() < 200 and bool((x[x.isfinite()].abs() < 1000).all()))

    def pair(self):
        first = self.pick()

        def broadcasts(shape):
            sizes = zip(shape[::-1], self.shape(first)[::-1], strict=False)
            return all(m == n or 1 in (m, n) for m, n in sizes)

        return self.random.permutation([first, self.pick(broadcasts)]).tolist()

    def with_axis(self):
        position = self.pick(len)
        rank = len(self.shape(position))
        return position, int(self.random.integers(-rank, rank))

    def floats(self, shape):
        x = self.random.normal(size=shape)
        is_edge = self.random.random(shape) < (self.choose([0, 0.1, 0.5]) if self.edges else 0)
        return np.where(is_edge, self.random.choice(EDGES, shape), x)

    def integers(self, low, high, shape, error, dtype=None, strays=None):
        """Feed integers from a range. With `edges`, one may be outside it, and raise `error`."""
        dtype = dtype or self.choose(INTEGERS[low < 0 :] if high < 127 else ["int64"])
        x = np.array(self.random.integers(low, high, shape), dtype)
        if self.edges and self.random.random() < 0.3:
            stray = np.array(self.choose(strays or [low - 1, high])).astype(dtype)
            x.flat[self.random.integers(math.prod(shape))], self.error = stray, error
        return self.feed(x)

    def feed(self, array):
        position = len(self._values)
        self.inputs[position] = array
        self._values.append(torch.tensor(array))
        if array.dtype.kind == "f":
            self.fed_floats.append(position)
        return position
