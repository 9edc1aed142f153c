"""NumPy arrays from the arrays and tensors of other libraries."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin.errors import InvalidArgument


def is_array(value: object) -> bool:
    return _is_numpy_readable(value) or hasattr(value, "__dlpack__") or _is_sparse(value)


def as_array(value: Any, what: str) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
    """The values of an array or a tensor, and which of them are masked, if any are."""
    if type(value) is np.ndarray and value.dtype.kind != "V":
        return value, None
    if _is_sparse(value):
        method = "toarray" if hasattr(value, "toarray") else "to_dense"
        raise InvalidArgument(f"{what} is a sparse matrix; make it dense with .{method}()")
    try:
        tensor = untensored(value)
        array = np.asarray(tensor) if _is_numpy_readable(tensor) else np.from_dlpack(tensor)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InvalidArgument(f"{what} cannot be read as a NumPy array: {error}") from None
    if array.dtype.kind == "V" and np.can_cast(array.dtype, np.float32) and not array.dtype.names:
        array = array.astype(np.float32)  # JAX and TensorFlow bring their own bfloat16.
    if isinstance(value, np.ndarray) and np.any(mask := getattr(value, "mask", False)):
        return array, np.asarray(mask)
    return array, None


def untensored(value: Any) -> Any:
    """A PyTorch tensor as one that NumPy can read. Any other value is left as it is."""
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    # Of the narrow floats, NumPy has only this one.
    is_half = str(getattr(tensor, "dtype", "")) == "torch.float16"
    return tensor.float() if is_narrow and not is_half else tensor


def _is_numpy_readable(value: object) -> bool:
    return (
        hasattr(value, "__array__")
        or hasattr(value, "__array_interface__")
        or isinstance(value, memoryview)
    )


def _is_sparse(value: object) -> bool:
    # On a pandas object, any attribute could be a column or a row of that name.
    return hasattr(type(value), "toarray") or (
        hasattr(type(value), "is_sparse") and "sparse" in str(getattr(value, "layout", ""))
    )
