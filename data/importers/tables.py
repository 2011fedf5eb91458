"""Arrow columns as arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import is_numeric


def as_array(values: Any) -> NDArray[Any] | None:
    """A column of numbers, or of equal lists of them, as (rows, ...). None for any other. Nulls become NaN."""
    values = getattr(values, "storage", values)
    shape = [len(values)]
    while hasattr(values, "value_lengths"):
        lengths = np.asarray(values.value_lengths())
        if not len(lengths) or (lengths != lengths[0]).any():
            return None
        shape.append(int(lengths[0]))
        values = values.flatten()
    array = values.to_numpy(zero_copy_only=False)
    # A copy, so that a row which is kept does not keep its whole batch of images alive.
    return array.reshape(shape).copy() if is_numeric(array.dtype) else None
