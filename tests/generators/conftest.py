import pytest


@pytest.fixture(params=["llvm", pytest.param("triton_interpreter", marks=pytest.mark.triton)])
def generator(request):
    return request.param
