"""The Prometheus endpoint."""

from tailcut import _native
from tailcut._messages import logger


def serve_metrics(address: int | str = 9464) -> str | None:
    """Serves this process's metrics to Prometheus until it ends, and returns ``"HOST:PORT"``.

    `address` is a port, which is bound on loopback, or ``"HOST:PORT"``. If the port is taken, as
    by another rank of the node, the first free one of the next 63 is used. If none can be had,
    this warns and returns None, and the training goes on. Another call only returns the address.
    Forked workers neither serve nor count.
    """
    try:
        return _native.serve_metrics(str(address))
    except OSError as error:
        logger.warning("%s", error)
        return None
