"""The check that ends every test on the cluster can fail."""

from distributed import SchedulerPlugin

from executor.exchange.store import open_store
from tests.conftest import leftovers


def test_a_plugin_a_client_and_a_store_are_found(client):
    def litter(dask_scheduler):
        dask_scheduler.add_plugin(SchedulerPlugin(), name="coded-plugin")
        dask_scheduler.client_desires_keys([], client="coded-client")

    def tidy(dask_scheduler):
        dask_scheduler.remove_plugin("coded-plugin")
        del dask_scheduler.clients["coded-client"]

    def open_one(dask_worker):
        dask_worker.test_store = open_store(dask_worker)

    assert leftovers(client) == []
    client.run_on_scheduler(litter)
    client.run(open_one)
    found = leftovers(client)
    client.run_on_scheduler(tidy)
    client.run(lambda dask_worker: dask_worker.test_store.close())
    assert found[:2] == ["coded-plugin", "coded-client"]
    assert sum("ShuffleStore" in name for name in found) == len(client.nthreads())
