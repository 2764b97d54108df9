"""Makes the values of fields that are not of Python's built-in types."""

import json
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from functools import lru_cache
from importlib import import_module
from typing import Any
from zoneinfo import ZoneInfo

_EPOCH = datetime(1970, 1, 1)

integer = int
decimal = Decimal
document = json.loads


def _pandas() -> Any:
    """Python's own times end at microseconds, so pyarrow too gives pandas' for finer ones."""
    try:
        return import_module("pandas")
    except ImportError:
        raise ValueError("it has nanoseconds, which need the package pandas") from None


def duration(count: int, nanoseconds: int) -> timedelta:
    microseconds, rest = divmod(count * nanoseconds, 1000)
    exact: timedelta = _pandas().Timedelta(count) if rest else timedelta(microseconds=microseconds)
    return exact


def day(days: int) -> date:
    return _EPOCH.date() + timedelta(days=days)


def time_of_day(nanoseconds: int) -> time:
    return (_EPOCH + duration(nanoseconds // 1000, 1000)).time()


def moment(count: int, nanoseconds: int, zone: str | None) -> datetime:
    is_fine = count * nanoseconds % 1000
    plain: datetime = (
        _pandas().Timestamp(count) if is_fine else _EPOCH + duration(count, nanoseconds)
    )
    return plain if zone is None else plain.replace(tzinfo=timezone.utc).astimezone(_zone(zone))


@lru_cache(maxsize=64)
def _zone(name: str) -> tzinfo | None:
    if name.startswith(("+", "-")):
        return datetime.strptime(name.ljust(5, "0"), "%z").tzinfo
    return timezone.utc if name == "UTC" else ZoneInfo(name)


def array(data: bytearray, dtype: str, shape: list[int]) -> Any:
    import numpy

    # The empty index turns an array with no axes into a scalar, and leaves any other as it is.
    return numpy.frombuffer(data, dtype).reshape(shape)[()]
