"""Remote devices: the workers of a `dask.distributed` cluster."""

from modfs_dask.job import connect, disconnect

__all__ = ["connect", "disconnect"]
