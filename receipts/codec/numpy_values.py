"""numpy's scalars and arrays. This module is loaded only when such a value is met."""

from __future__ import annotations

from typing import Any

import numpy
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from crewledger.receipts.codec.forms import Inexact, Parts

#: An array up to this size is written out, so that a person who approves it can read it. A larger one is bytes.
_READABLE_SIZE = 1000


def take_apart(value: Any) -> Parts:
    is_scalar = isinstance(value, numpy.generic)
    if not (is_scalar or type(value) is numpy.ndarray) or type(value) is numpy.record:
        raise Inexact(f"a {type(value).__name__}")
    array = numpy.asarray(value)
    dtype = array.dtype
    if dtype.metadata or dtype.isalignedstruct or dtype.kind not in "biufcmMOSUV" or (dtype.hasobject and dtype.names):
        raise Inexact(f"a numpy value of the type {dtype}")
    details = {"dtype": dtype_to_descr(dtype)}
    if is_scalar and dtype.kind in "SU":
        # An array would drop trailing NUL characters.
        return "numpy.text", str.__str__(value) if dtype.kind == "U" else bytes(memoryview(value)), {}
    if is_scalar and _is_number(dtype):
        return "numpy.number", value.item(), details
    flat = array.reshape(-1)
    if dtype.kind == "O" or (array.size <= _READABLE_SIZE and (_is_number(dtype) or dtype.kind == "U")):
        content = flat.tolist()
    elif dtype.kind in "mM" and array.size <= _READABLE_SIZE:
        content = flat.astype("int64").tolist()
    else:
        content = flat.tobytes()
    return "numpy.array", content, details | {"shape": None if is_scalar else list(array.shape)}


def rebuild(form: str, content: Any, details: dict[str, Any]) -> Any:
    if form == "numpy.text":
        return numpy.str_(content) if isinstance(content, str) else numpy.bytes_(content)
    dtype = descr_to_dtype(details["dtype"])
    if form == "numpy.number":
        return dtype.type(content)
    if isinstance(content, bytes):
        flat = numpy.frombuffer(content, dtype).copy()
    elif dtype.kind == "O":
        flat = numpy.fromiter(content, dtype, len(content))
    else:
        flat = numpy.array(content, "int64").astype(dtype) if dtype.kind in "mM" else numpy.array(content, dtype)
    return flat[0] if details["shape"] is None else flat.reshape(details["shape"])


def _is_number(dtype: Any) -> bool:
    """Whether Python's own numbers hold every value of this type."""
    return bool(dtype.kind in "biuf" and dtype.itemsize <= 8)
