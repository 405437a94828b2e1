"""pandas's tables, columns, indexes and scalars. This module is loaded only when such a value is met."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy
import pandas  # type: ignore[import-untyped]

from crewledger.receipts.codec.forms import Inexact, Parts


def take_apart(value: Any) -> Parts:
    kind = type(value)
    if value is pandas.NA or value is pandas.NaT:
        return "pandas.missing", None, {"name": "NA" if value is pandas.NA else "NaT"}
    if kind is pandas.Timestamp:
        return "pandas.timestamp", value.isoformat(), {"utc": value.asm8, "zone": value.tz}
    if kind is pandas.Timedelta:
        return "pandas.timedelta", str(value), {"length": value.asm8}
    if kind is pandas.Period:
        return "pandas.period", str(value), {"ordinal": value.ordinal, "frequency": value.freqstr}
    if kind is pandas.Interval:
        return "pandas.interval", [value.left, value.right, value.closed], {}
    if kind is pandas.DataFrame:
        data = [_values(column) for _, column in value.items()]
        return "pandas.frame", {"columns": value.columns, "index": value.index, "data": data}, _settings(value)
    if kind is pandas.Series:
        return "pandas.series", {"name": value.name, "index": value.index, "data": _values(value)}, _settings(value)
    if kind is pandas.RangeIndex:
        return "pandas.range", range(value.start, value.stop, value.step), {"name": value.name}
    if kind is pandas.MultiIndex:
        return "pandas.levels", {"levels": list(value.levels), "codes": list(value.codes)}, {"names": list(value.names)}
    if isinstance(value, pandas.Index):
        return "pandas.index", _values(value), {"name": value.name, "frequency": _frequency(value)}
    if isinstance(value, pandas.api.extensions.ExtensionArray):
        return _extension_array(value)
    raise Inexact(f"a {kind.__name__}")


def rebuild(form: str, content: Any, details: dict[str, Any]) -> Any:
    match form.removeprefix("pandas."):
        case "missing":
            return pandas.NA if details["name"] == "NA" else pandas.NaT
        case "timestamp":
            moment = pandas.Timestamp(details["utc"])
            return moment.tz_localize("UTC").tz_convert(details["zone"]) if details["zone"] else moment
        case "timedelta":
            return pandas.Timedelta(details["length"])
        case "period":
            return pandas.Period(ordinal=details["ordinal"], freq=details["frequency"])
        case "interval":
            return pandas.Interval(*content)
        case "frame":
            columns = {place: pandas.Series(data, dtype=data.dtype) for place, data in enumerate(content["data"])}
            frame = pandas.DataFrame(columns, index=pandas.RangeIndex(len(content["index"])))
            frame.index, frame.columns = content["index"], content["columns"]
            return _with_settings(frame, details)
        case "series":
            return _with_settings(pandas.Series(**content, dtype=content["data"].dtype), details)
        case "range":
            return pandas.RangeIndex(content.start, content.stop, content.step, name=details["name"])
        case "levels":
            return pandas.MultiIndex(**content, names=details["names"])
        case "index":
            index = pandas.Index(content, dtype=content.dtype, name=details["name"], tupleize_cols=False)
            return type(index)(index, freq=details["frequency"]) if details["frequency"] else index
        case "categorical":
            return pandas.Categorical.from_codes(**content, ordered=details["ordered"])
        case "zoned":
            return pandas.DatetimeIndex(content).tz_localize("UTC").tz_convert(details["zone"]).array
        case "array":
            return pandas.array(content, dtype=_dtype(**details))
    raise ValueError("a later release wrote it")


def _values(column: Any) -> Any:
    return column.to_numpy() if isinstance(column.dtype, numpy.dtype) else column.array


def _settings(table: Any) -> dict[str, Any]:
    return {"attrs": table.attrs, "duplicates": table.flags.allows_duplicate_labels}


def _with_settings(table: Any, details: dict[str, Any]) -> Any:
    table.attrs, table.flags.allows_duplicate_labels = details["attrs"], details["duplicates"]
    return table


def _frequency(index: Any) -> str | None:
    if not isinstance(index, pandas.DatetimeIndex | pandas.TimedeltaIndex) or index.freq is None:
        return None
    with suppress(ValueError):
        if pandas.tseries.frequencies.to_offset(index.freqstr) == index.freq:
            return str(index.freqstr)
    raise Inexact("an index with a custom frequency")


def _extension_array(array: Any) -> Parts:
    dtype = array.dtype
    if isinstance(dtype, pandas.CategoricalDtype):
        return "pandas.categorical", {"categories": array.categories, "codes": array.codes}, {"ordered": array.ordered}
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return "pandas.zoned", array.tz_convert(None).to_numpy(), {"zone": dtype.tz}
    items = array.tolist()
    if isinstance(dtype, pandas.StringDtype):
        return "pandas.array", items, {"name": dtype.name, "storage": dtype.storage}
    # Any library can add a type of column, so one is stored only if it is seen to come back.
    with suppress(TypeError, ValueError, NotImplementedError):
        back = pandas.array(items, dtype=_dtype(str(dtype)))
        if type(back) is type(array) and back.dtype == dtype and back.equals(array):
            return "pandas.array", items, {"name": str(dtype)}
    raise Inexact(f"a pandas array of the type {dtype}")


def _dtype(name: str, storage: str | None = None) -> Any:
    if storage is None:
        return pandas.api.types.pandas_dtype(name)
    return pandas.StringDtype(storage, numpy.nan) if name == "str" else pandas.StringDtype(storage)
