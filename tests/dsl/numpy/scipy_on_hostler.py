"""Calls SciPy on hostler arrays, and saves the results to the .npz file given.

SciPy reads SCIPY_ARRAY_API when it is imported, so `test_scipy.py` runs this in its own process.
"""

import sys
from pathlib import Path

import numpy as np
from scipy import fft, integrate, signal, special, stats
from scipy.cluster import vq

import hostler as hl

EXPORTED = {
    "special.logsumexp": lambda x: special.logsumexp(x, axis=1),
    "special.softmax": lambda x: special.softmax(x, axis=1),
    "special.log_softmax": lambda x: special.log_softmax(x, axis=1),
    "stats.zscore": lambda x: stats.zscore(x, axis=1),
    "stats.skew": lambda x: stats.skew(x, axis=1),
    "stats.gmean": lambda x: stats.gmean(x, axis=1),
    "stats.circmean": lambda x: stats.circmean(x, axis=1),
    "fft.rfft": fft.rfft,
    "integrate.trapezoid": integrate.trapezoid,
    "integrate.cumulative_trapezoid": integrate.cumulative_trapezoid,
    "signal.fftconvolve": lambda x: signal.fftconvolve(x, x),
    "signal.hilbert": signal.hilbert,
    "cluster.vq.whiten": vq.whiten,
}
# These branch on values in Python, or index by a mask.
EAGER_ONLY = {
    "stats.moment": lambda x: stats.moment(x, order=3, axis=1),
    "stats.hmean": lambda x: stats.hmean(x, axis=1),
    "stats.rankdata": lambda x: stats.rankdata(x, axis=1),
}

if __name__ == "__main__":
    path = Path(sys.argv[1])
    example, x = np.random.default_rng(0).uniform(0.2, 2, (2, 3, 8))
    results = {}
    for name, function in (EXPORTED | EAGER_ONLY).items():
        results[f"numpy {name}"] = function(x)
        results[f"eager {name}"] = result = function(hl.asarray(x))
        assert isinstance(result, hl.Array), name
        if name in EXPORTED:
            hl.export(function, example).save(artifact := path.with_name(f"{name}.hostler"))
            results[f"artifact {name}"] = hl.load(artifact)(x)
    np.savez(path, **results)
