"""The Fourier transforms of the array API standard."""

from hostler.dsl.numpy.fft import *  # noqa: F403
from hostler.dsl.numpy.fft import __all__ as __all__
