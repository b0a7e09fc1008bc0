"""One line of progress, in a terminal or a notebook. Messages go to the logger `tb_prune`."""

import logging
import sys
import time
from typing import Any

LOG = logging.getLogger("tb_prune")
LEVELS = {"trace": 5, "debug": logging.DEBUG, "info": logging.INFO, "warn": logging.WARNING}


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


class Progress:
    """By default it shows only where someone is looking."""

    def __init__(self, is_shown: bool | None) -> None:
        is_watched = _in_notebook() or (sys.stderr is not None and sys.stderr.isatty())
        self._is_shown = is_watched if is_shown is None else is_shown
        self._last = 0.0
        self._width = 0
        self._display: Any = None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._draw("")

    def listen(self, kind: str, text: str, done: int, total: int) -> None:
        if kind == "progress":
            self.update(text, done, total)
        elif kind != "text":
            level = LEVELS.get(kind, logging.ERROR)
            if LOG.isEnabledFor(level):
                self._draw("")
            LOG.log(level, "%s", text)

    def update(self, stage: str, done: int, total: int) -> None:
        if self._is_shown and (done in (0, total) or time.monotonic() > self._last + 0.1):
            self._last, share = time.monotonic(), done / max(total, 1)
            self._draw(f"{stage:16} [{'#' * round(30 * share):30}] {share:4.0%}")

    def _draw(self, line: str) -> None:
        if not line and not self._width:
            return
        if not _in_notebook():
            print(f"\r{line:{self._width}}", end="" if line else "\r", file=sys.stderr, flush=True)
        elif self._display is None:
            self._display = sys.modules["IPython"].display.display({"text/plain": line}, raw=True, display_id=True)
        else:
            self._display.update({"text/plain": line}, raw=True)
        self._width = len(line)
