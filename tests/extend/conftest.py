import pytest

from jaxstencil.lowering import registry


@pytest.fixture(autouse=True)
def forget_new_back_ends():
    before = {primitive: dict(table) for primitive, table in registry._lowerings.items()}
    yield
    registry._lowerings.update(before)
