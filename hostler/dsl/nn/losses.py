"""Loss functions."""

from __future__ import annotations

from hostler.dsl.array import ArrayLike
from hostler.dsl.nn.arguments import check_shape, floats, to_fraction
from hostler.dsl.numpy.arguments import check_choice
from hostler.dsl.staging import operation
from hostler.dsl.values import to_axis, to_int, to_value
from hostler.ir import build, dtypes, ops
from hostler.ir.builder import emit
from hostler.ir.errors import DTypeError
from hostler.ir.graph import Value
from hostler.transforms.activations import widened


@operation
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
    x, counted = build.move_axis(given, axis, -1), None
    if targets.dtype in dtypes.FLOAT:
        why = "float labels are a probability for each logit"
        check_shape("cross_entropy", "labels", targets, given.shape, why)
        logs = emit(ops.LogSoftmax((x.rank - 1,)), widened(x))
        shares = build.convert(build.move_axis(targets, axis, -1), logs.dtype)
        impossible = build.equal(shares, 0) & ~build.is_finite(logs)
        loss = -build.reduce_sum(shares * build.select(impossible, 0, logs), -1)
    elif targets.dtype in dtypes.INTEGER:
        why = f"there is one for each row of the logits {given.type}"
        check_shape("cross_entropy", "labels", targets, x.shape[:-1], why)
        (targets,) = build.as_indices([targets])
        loss = emit(ops.CrossEntropy(), widened(x), targets)
        if ignore_index is not None:
            counted = build.not_equal(targets, to_int(ignore_index, "ignore_index"))
    else:
        raise DTypeError(f"the labels of cross_entropy are integers or floats, not {targets.type}")
    if smoothing:
        logs = emit(ops.LogSoftmax((x.rank - 1,)), widened(x))
        loss = (1 - smoothing) * loss - smoothing * build.reduce_sum(logs, -1) / x.shape[-1]
    if counted is not None:
        loss = build.select(counted, loss, 0)
    if reduction != "none":
        count = build.reduce_sum(build.convert(counted, loss.dtype)) if counted else loss.type.size
        loss = build.reduce_sum(loss) / (count if reduction == "mean" else 1)
    return build.convert(loss, given.dtype)
