"""Reading a checkpoint into new arrays or live objects."""

from modfs.checkpoint.loading.calls import Summary, TensorInfo, Verification
from modfs.checkpoint.loading.comparing import Comparison

__all__ = ["Comparison", "Summary", "TensorInfo", "Verification"]

# Pickles look for them here, wherever they are defined.
Summary.__module__ = TensorInfo.__module__ = Verification.__module__ = __name__
Comparison.__module__ = __name__
