"""Reading a checkpoint into new arrays or live objects."""

from modfs.checkpoint.loading.calls import Summary, TensorInfo, Verification

__all__ = ["Summary", "TensorInfo", "Verification"]  # Stored pickles look for them here.
