"""Stopping at a safe point. A signal handler only raises a flag; long loops look at it."""

import signal
import threading

_requested = threading.Event()


class Interrupted(BaseException):
    """The job stopped on request with its progress saved. Not an Exception, so nothing swallows it."""


def stop_on(*signals: signal.Signals) -> None:
    def handle(number: int, _frame: object) -> None:
        if number == signal.SIGINT and requested():
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        request()

    for number in signals:
        signal.signal(number, handle)


def request() -> None:
    _requested.set()


def requested() -> bool:
    return _requested.is_set()


def check() -> None:
    if requested():
        raise Interrupted
