"""Remote devices: the workers of a `dask.distributed` cluster."""

from modfs_dask.job import connect, disconnect
from modfs_dask.sharing import shared_variable

__all__ = ["connect", "disconnect", "shared_variable"]
