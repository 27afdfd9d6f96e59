"""What evenstep reads from the driver's own library."""

from evenstep_engines.backends import cuda


def test_the_driver_says_which_cuda_it_runs():
    assert cuda.driver_cuda() == (13, 0)
