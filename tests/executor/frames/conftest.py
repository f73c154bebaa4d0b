import gc

import pytest

from executor.lab import cluster as lab
from tests.conftest import WORKERS


@pytest.fixture(scope="module")
def forked_cluster():
    """For tests that kill workers: a fork need not import pandas again. All have one hash seed."""
    preloaded = (*lab.PRELOADED, "dask.dataframe", "executor.frames.expressions")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lab, "PRELOADED", preloaded)
        with lab.dask_cluster(WORKERS, forked=True) as started:
            patch.undo()
            yield started


@pytest.fixture
def client(client):
    with client.as_current():
        yield client
    gc.collect()  # Dask's expressions hold their futures in cycles


@pytest.fixture
def reports():
    return []
