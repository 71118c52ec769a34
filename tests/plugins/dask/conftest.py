import pytest
from distributed import Client

import modfs_dask
from modfs import runtime as rt
from modfs_dask.job import local_cluster


@pytest.fixture(scope="module")
def client(gcs_server):
    """Three worker processes, which see the local GCS server. No test may kill one of them."""
    with local_cluster(3) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def context():
    with rt.Context() as context:
        yield context
    modfs_dask.disconnect(context)


@pytest.fixture
def names(context, client):
    """The workers' devices, in a context that the test is inside."""
    return modfs_dask.connect(context, client)
