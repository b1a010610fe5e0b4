"""XLA's flags as a CompileOptionsProto.

jaxlib's own would hold all its defaults, which are wrong for a plugin of another version.
"""

from __future__ import annotations

from collections.abc import Mapping

from hostler.runtime.protobuf import field

# XLA's default loses NaN in a minimum or a maximum. jaxlib turns that off too.
_ALWAYS = {"xla_cpu_enable_fast_min_max": False, "xla_gpu_enable_fast_min_max": False}
# The fields of OptionOverrideProto.
_KINDS = {str: 1, bool: 2, int: 3}


def encoded(flags: Mapping[str, str | int]) -> bytes:
    one_replica_and_partition = field(3, field(4, 1) + field(5, 1))
    return one_replica_and_partition + b"".join(
        field(7, field(1, name) + field(2, field(_KINDS[type(value)], value)))
        for name, value in sorted({**_ALWAYS, **flags}.items())
    )
