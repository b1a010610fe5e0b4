"""Random well-typed graphs, with nested regions that capture outer values.

Integers wrap around, so they are exact. Floats stay small and never decide a branch or an order,
so rounding cannot grow into a different result.
"""

import random

import numpy as np

from hostler.ir import dtypes, ops
from hostler.ir.builder import closed_graph, emit, emit_all, region
from hostler.ir.emit import prims, regions
from hostler.ir.types import TensorType

INTEGERS = [dtypes.int32, dtypes.uint8, dtypes.int64]
NUMBERS = [*INTEGERS, dtypes.float64, dtypes.float64]
SIZES = [0, *[1, 2, 3, 4] * 4]


def random_graph(seed):
    """A graph, and arguments for it."""
    chance = random.Random(seed)
    maker = _Maker(chance, [], depth=2)
    types = [TensorType((), dtypes.int32), *(maker.any_type() for _ in range(3))]

    def body(*inputs):
        maker.pool += inputs
        return [result for _ in range(4) for result in maker.grow()]

    return closed_graph(body, types), [maker.array(type) for type in types]


class _Maker:
    """Adds nodes on the values in `pool`, which holds those of the enclosing graphs too."""

    def __init__(self, chance, pool, depth):
        self.chance, self.pool, self.depth = chance, pool, depth

    def any_shape(self, least=0):
        return tuple(self.chance.choices(SIZES, k=self.chance.randint(least, 2)))

    def any_type(self, least=0, among=NUMBERS):
        return TensorType(self.any_shape(least), self.chance.choice(among))

    def array(self, type):
        numbers = np.array([self.chance.uniform(-4, 4) for _ in range(type.size)])
        whole = numbers if type.dtype in dtypes.FLOAT else numbers.astype(int)
        return whole.astype(type.dtype).reshape(type.shape)

    def value(self, type):
        """A value of this type, made from one of the pool, more often a recent one."""
        usable = [
            x
            for x in self.pool
            if x.type.size and (x.dtype not in dtypes.FLOAT or type.dtype in dtypes.FLOAT)
        ]
        if self.chance.random() < 0.1:
            return prims.constant(self.array(type), type.dtype)
        (x,) = self.chance.choices(usable, [1.5**i for i in range(len(usable))])
        if x.shape != type.shape and x.rank:
            flat = prims.reshape(x, [x.type.size])
            tiled = prims.concat([flat] * (type.size // x.type.size + 1), 0)
            x = prims.reshape(tiled[: type.size], type.shape)
        x = prims.broadcast_to(x, type.shape)
        if type.dtype in dtypes.FLOAT and x.dtype != type.dtype:
            x = prims.rem(x, 3)
        return prims.convert(x, type.dtype)

    def index(self, shape=()):
        return prims.rem(self.value(TensorType(shape, dtypes.int32)), 5)

    def grow(self):
        steps = [self.elementwise, self.rearrange, self.indexed, self.summed]
        if self.depth:
            steps = [*steps[:2], self.chance.choice(steps[2:]), self.cond, self.loop, self.scan]
            steps += [self.call, self.map, self.reduce, self.sort]
        results = self.chance.choice(steps)()
        self.pool += [prims.tanh(x) if x.dtype in dtypes.FLOAT else x for x in results]
        return results

    def body(self, inputs, types):
        """Fills a region, and gives results of these types that depend on its inputs."""
        inner = _Maker(self.chance, [*self.pool[:1], *self.pool[1:][-3:], *inputs], self.depth - 1)
        inner.grow()
        return [inner.value(type) + inner.value(type) for type in types]

    def elementwise(self):
        type = self.any_type()
        x, y = self.value(type), self.value(type)
        choices = [ops.Add(), ops.Sub(), ops.Mul(), ops.Min(), ops.Max()]
        if type.dtype in dtypes.FLOAT:
            x = emit(self.chance.choice([ops.Sin(), ops.Erf(), ops.Abs(), ops.Logistic()]), x)
        else:
            choices += [ops.Xor(), ops.And(), ops.ShiftLeft(), ops.ShiftRightArithmetic()]
        pick = self.index(type.shape) > prims.iota([5], 0)[1]
        return [prims.select(pick, emit(self.chance.choice(choices), x, y), -x)]

    def rearrange(self):
        x, between = self.value(self.any_type(1)), self.chance.randint
        x = prims.transpose(x, self.chance.sample(range(x.rank), x.rank))
        low, high, gaps = ([between(least, 2) for _ in x.shape] for least in (-1, 1, 0))
        x = prims.pad(prims.reverse(x, 0), low, high, gaps, self.value(x.type.scalar))
        return [prims.slice_axis(x, -1, between(0, x.shape[-1]) // 2, x.shape[-1], between(1, 2))]

    def indexed(self):
        x = self.value(self.any_type(1))
        sizes = [self.chance.randint(min(size, 1), size) for size in x.shape]
        starts, axis = [self.index() for _ in sizes], self.chance.randrange(x.rank)
        indices = self.index(self.any_shape())
        windows = emit(ops.Gather((axis,), (max(sizes[axis], 1),)), x, indices)
        combine = self.chance.choice(["set", "add", "mul", "min", "max"])
        return self.chance.choice(
            [
                [prims.dynamic_slice(x, starts, sizes)],
                [prims.dynamic_update(x, self.value(x.type.with_shape(sizes)), starts)],
                [windows],
                [emit(ops.Scatter((axis,), combine), x, self.value(windows.type), indices)],
            ]
        )

    def summed(self):
        x = self.value(self.any_type(1))
        y = self.value(x.type.with_shape((*x.shape[::-1], 2)))
        batch = ((1,), (0,)) if x.rank == 2 and self.chance.random() < 0.5 else ((), ())
        product = emit(ops.DotGeneral(((0,), (x.rank - 1,)), batch), x, y)
        return [self.chance.choice([prims.reduce_sum, prims.reduce_prod])(x, 0), product]

    def some_types(self):
        return [self.any_type() for _ in range(self.chance.randint(1, 2))]

    def cond(self):
        types, selector, count = self.some_types(), self.index(), self.chance.randint(1, 3)
        selector = selector > 0 if count == 2 else selector
        return regions.cond(selector, [lambda: self.body([], types)] * count)

    def loop(self):
        types = self.some_types()
        carry = list(map(self.value, types))
        return regions.for_loop(0, self.index(), lambda *xs: self.body(xs, types), carry)

    def scan(self):
        types, y, xs = self.some_types(), self.any_type(), self.value(self.any_type(1))

        def step(carry, rows):
            *carry, row = self.body([*carry, *rows], [*types, y])
            return carry, [row]

        options = self.chance.random() < 0.5, self.chance.randint(0, 3)
        carry, ys = regions.scan(step, list(map(self.value, types)), [xs], xs.shape[0], *options)
        return [*carry, *ys]

    def call(self):
        type = self.any_type()
        graph, captures = region(lambda x: self.body([x], [type]), [type])
        call = ops.Call("twice", graph)
        return emit_all(call, emit(call, self.value(type), *captures), *captures)

    def map(self):
        x, types = self.value(self.any_type()), [type.scalar for type in self.some_types()]
        graph, captures = region(lambda x: self.body([x], types), [x.type.scalar])
        return emit_all(ops.Map(1, graph), x, *captures)

    def reduce(self):
        x = self.value(self.any_type(1, INTEGERS))
        axes = sorted(self.chance.sample(range(x.rank), self.chance.randint(1, x.rank)))
        plain = self.chance.random() < 0.3

        # a + b + w*a*b is associative for any w that depends on neither, and 0 is its identity.
        def combine(first, second):
            (a,), (b,) = first, second
            return [a + b + (3 if plain else self.body([], [a.type])[0]) * a * b]

        return regions.reduce([x], [prims.constant(0, x.dtype)], combine, axes)

    def sort(self):
        keys = self.value(self.any_type(1, INTEGERS))
        others = self.value(keys.type.with_dtype(self.chance.choice(NUMBERS)))
        scalar, seed, plain = keys.type.scalar, self.chance.random(), self.chance.random() < 0.3

        # Both sides get the same random function, so the comparator is an order.
        def key(x):
            maker = _Maker(random.Random(seed), self.pool, self.depth)
            return x & 3 if plain else maker.body([x], [scalar])[0]

        axis = self.chance.randrange(keys.rank)
        return regions.sort([keys, others], lambda a, b: key(a[0]) < key(b[0]), axis)
