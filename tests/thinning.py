"""`--cases N` runs every test, but at most N of its parametrised cases."""

import collections
import zlib


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, help="run at most this many cases of each test")


def pytest_collection_modifyitems(config, items):
    if (most := config.getoption("--cases")) is None:
        return
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    # Cases alternate between back ends, so a regular stride could miss one of them altogether.
    shuffled = lambda item: zlib.crc32(item.nodeid.encode())
    dropped = {item for each in cases.values() for item in sorted(each, key=shuffled)[most:]}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
