"""On one device a sharding constraint asks for nothing."""

from hostler.ir import ops
from hostler.transforms.decompose.core import DECOMPOSITIONS

DECOMPOSITIONS[ops.ShardingConstraint] = lambda op, x: [x]
