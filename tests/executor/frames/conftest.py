import gc

import pytest

from executor.lab.cluster import PRELOADED, dask_cluster
from tests.conftest import WORKERS


@pytest.fixture(scope="module")
def forked_cluster():
    """For tests that kill workers: a fork need not import pandas again. All have one hash seed."""
    preloaded = (*PRELOADED, "dask.dataframe", "executor.frames.expressions")
    with dask_cluster(WORKERS, forked=True, preloaded=preloaded) as started:
        yield started


@pytest.fixture
def client(client):
    with client.as_current():
        yield client
    gc.collect()  # Dask's expressions hold their futures in cycles


@pytest.fixture
def reports():
    return []
