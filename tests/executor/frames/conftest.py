import gc

import pytest


@pytest.fixture
def client(client):
    with client.as_current():
        yield client
    gc.collect()  # Dask's expressions hold their futures in cycles


@pytest.fixture
def reports():
    return []
