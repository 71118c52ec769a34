"""An op as a user would write it. Its pickles name this module and these functions."""

import modfs.runtime as rt


def negate(xp, x):
    return xp.negative(x)


def same_spec(spec):
    return spec


NEGATE = rt.Op("Negate", negate, same_spec, examples=[rt.Example([1.0])])
