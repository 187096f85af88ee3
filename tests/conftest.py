import gc


def pytest_configure(config):
    if config.getoption("numprocesses", 0) and not hasattr(config, "workerinput"):
        return  # The xdist controller runs no test, and importing torch in it would delay the workers by seconds.
    gc.set_threshold(50_000)  # allocations between collections; the default of 700 slows imports and tests
    config.pluginmanager.import_plugin("tests.support.fixtures")


def pytest_collection_finish():
    gc.freeze()  # each full collection would otherwise traverse all of torch's objects


def pytest_sessionfinish():
    gc.unfreeze()
