"""`--cases N` runs every test, but at most N of its cases. `--share S` runs that share of them."""

import collections
import zlib


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, help="run at most this many cases of each test")
    parser.addoption("--share", type=float, default=1, help="of the tests that --cases leaves")


def pytest_collection_modifyitems(config, items):
    if (most := config.getoption("--cases")) is None:
        return
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    # Cases alternate between back ends, so a regular stride could miss one of them altogether.
    shuffled = lambda item: zlib.crc32(item.nodeid.encode())
    dropped = {item for each in cases.values() for item in sorted(each, key=shuffled)[most:]}
    share = 2**32 * config.getoption("--share")
    for name, each in cases.items():
        dropped.update(each if zlib.crc32(name.encode()) > share else [])
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
