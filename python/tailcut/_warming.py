"""What a `warm` returns, and warns of."""

import json
from typing import Any

from tailcut import _native
from tailcut._messages import logger


def warm_report(text: str, check: bool, name: str) -> dict[str, Any]:
    report = dict(json.loads(text))
    if not check and report["resident"] < report["samples"]:
        cause = report["errors"][0] if report["errors"] else "the rest do not fit in cache_size"
        logger.warning(
            "%d of the %d samples of %s are cached: %s",
            *(report["resident"], report["samples"], name, cause),
        )
    if lost := [it["name"] for it in report["evicted"]]:
        logger.warning(
            "to make room for %s, the cache evicted from %s; raise cache_size to keep both",
            *(name, _native.printable(", ".join(lost))),
        )
    return report
