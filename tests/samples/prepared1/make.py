"""The model of `deploy`, which is kept as format 1 wrote it.

hostler prepare make.py:artifact --arch plain --size batch=1:2 -o deploy
"""

import numpy as np

import hostler as hl

weight = np.arange(6, dtype=np.float32).reshape(3, 2)


def project(x, gain=2):
    hl.check(x.min() >= 0, "the least is {}", x.min())
    return x @ weight * (hl.ones((), hl.int8) * gain)


artifact = hl.export(project, "f32[batch,3]", 2).with_files({"notes.txt": b"format 1"})
