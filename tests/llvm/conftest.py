import pytest

from jaxstencil.lowering.llvm import host
from tests.processors import with_vector_bits


@pytest.fixture(params=[128, 256, 512])
def vector_bits(request):
    """Generates code of each width. LLVM splits vectors that are too wide for this processor."""
    with host.generating_for(with_vector_bits(request.param)):
        yield request.param
