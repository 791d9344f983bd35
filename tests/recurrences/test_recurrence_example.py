import numpy as np

from examples import stream_and_fit


def test_the_streamed_filter_is_recovered():
    used, found = stream_and_fit.main(samples=2000, chunk=500)
    np.testing.assert_allclose(found, used, atol=1e-3)
