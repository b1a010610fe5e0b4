"""Loss functions."""

from __future__ import annotations

from hostler.dsl.nn.arguments import check_shape, floats, to_fraction
from hostler.dsl.numpy.arguments import check_choice
from hostler.errors import DTypeError
from hostler.ir import dtypes, ops
from hostler.ir.builder import emit
from hostler.ir.emit import prims
from hostler.ir.graph import Value
from hostler.runtime.array import ArrayLike
from hostler.tracing.eager import operation
from hostler.tracing.values import to_axis, to_int, to_value
from hostler.transforms.expand.activations import widened


@operation("logits", "labels")
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int = -1,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Value:
    """The cross entropy of softmax(logits), whose classes lie along `axis`.

    `labels` are integers, without that axis, or probabilities of the logits' shape. A label out
    of range gives NaN. One that equals `ignore_index` gives 0, and the mean leaves it out.
    `reduction` is "mean", "sum" or "none".
    """
    check_choice(reduction, ("mean", "sum", "none"), "the reduction of cross_entropy")
    smoothing = to_fraction(label_smoothing, "the 'label_smoothing' of cross_entropy")
    (given,), targets = floats("cross_entropy", logits), to_value(labels)
    axis = to_axis(axis, given.rank, "cross_entropy")
    x, counted = prims.move_axis(given, axis, -1), None
    if targets.dtype in dtypes.FLOAT:
        why = "float labels are a probability for each logit"
        check_shape("cross_entropy", "labels", targets, given.shape, why)
        logs = emit(ops.LogSoftmax((x.rank - 1,)), widened(x))
        shares = prims.convert(prims.move_axis(targets, axis, -1), logs.dtype)
        impossible = prims.equal(shares, 0) & ~prims.is_finite(logs)
        loss = -prims.reduce_sum(shares * prims.select(impossible, 0, logs), -1)
    elif targets.dtype in dtypes.INTEGER:
        why = f"there is one for each row of the logits {given.type}"
        check_shape("cross_entropy", "labels", targets, x.shape[:-1], why)
        (targets,) = prims.as_indices([targets])
        loss = emit(ops.CrossEntropy(), widened(x), targets)
        if ignore_index is not None:
            counted = prims.not_equal(targets, to_int(ignore_index, "ignore_index"))
    else:
        raise DTypeError(f"the labels of cross_entropy are integers or floats, not {targets.type}")
    if smoothing:
        logs = emit(ops.LogSoftmax((x.rank - 1,)), widened(x))
        loss = (1 - smoothing) * loss - smoothing * prims.reduce_sum(logs, -1) / x.shape[-1]
    if counted is not None:
        loss = prims.select(counted, loss, 0)
    if reduction != "none":
        count = prims.reduce_sum(prims.convert(counted, loss.dtype)) if counted else loss.type.size
        loss = prims.reduce_sum(loss) / (count if reduction == "mean" else 1)
    return prims.convert(loss, given.dtype)
