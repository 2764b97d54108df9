"""The package's logger, and the sample's key in an error of a decoder or a transform."""

import logging

logger = logging.getLogger("tailcut")


def name_sample(error: Exception, key: str) -> None:
    """The error keeps its type, which its caller may be catching."""
    if error.args == (str(error),):
        error.args = (f"{error} (in the sample {key!r})",)
    else:
        # Its message is made from other fields. From Python 3.11 on, a traceback shows this.
        error.__dict__.setdefault("__notes__", []).append(f"in the sample {key!r}")
