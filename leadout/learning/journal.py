"""What the Trainer tells the operator: each change of version, tokens a step over time, and any fault."""

import json
import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from leadout.learning.private_files import write_private_file
from leadout.policy.payoff import ServiceCounts

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MAX_RECENT_BLOCKS = 1000  # by which a version's service is judged

ChangeKind = Literal["promoted", "rolled back", "removed"]

_MAX_CHANGES = 20
_HISTORY_PERIOD_S = 60.0
_MAX_HISTORY = 180


class Journal:
    """The record of one lineage. Any thread may call it, and it holds none of the users' text."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._changes: deque[dict[str, Any]] = deque(maxlen=_MAX_CHANGES)
        self._history: deque[dict[str, Any]] = deque(maxlen=_MAX_HISTORY)
        self._faults: dict[str, str] = {}  # the present one of each topic
        self._logged: set[str] = set()
        self._service: dict[int, deque[ServiceCounts]] = {}  # the recent reports, by version
        self._period_counts = ServiceCounts()
        self._period_version = 0
        self._period_began_at = clock()
        self._saved = ""
        self.highest_version = 0  # that was ever promoted, so that no number is used twice

    def load(self, path: Path) -> None:
        """Go on from an earlier Trainer's file. Nothing depends on it, so a damaged one is ignored."""
        with self._lock, suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(path.read_bytes())
            if stored["format_version"] == FORMAT_VERSION:
                self.highest_version = int(stored["highest_version"])
                self._changes.extend([_checked_change(**change) for change in stored["changes"]])
                self._history.extend([_checked_point(**point) for point in stored["history"]])

    def save(self, path: Path) -> None:
        """Write the changes and the history, if there is anything new in them."""
        report = self.report()
        stored = {"format_version": FORMAT_VERSION, "highest_version": self.highest_version}
        text = json.dumps(stored | {"changes": report["changes"], "history": report["history"]})
        if text != self._saved:
            write_private_file(path, lambda temporary: temporary.write_text(text))
            self._saved = text

    def report(self) -> dict[str, Any]:
        """The journal's fields of /status."""
        with self._lock:
            self._end_period_if_due()
            faults = list(self._faults.values())
            return {"changes": list(self._changes), "history": list(self._history), "faults": faults}

    def note_change(self, kind: ChangeKind, version: int, reason: str) -> None:
        logger.info("Version %d of the drafter is %s: %s.", version, kind, reason)
        with self._lock:
            self._changes.append(_checked_change(self._clock(), kind, version, reason))
            self.highest_version = max(self.highest_version, version)

    def note_fault(self, topic: str, message: str) -> None:
        """Show a fault until its topic is cleared. However often it comes, it is logged once."""
        with self._lock:
            self._faults[topic] = message
            is_new = message not in self._logged
            self._logged.add(message)
        if is_new:
            logger.warning("Learning is held up, and serving goes on: %s", message)

    def clear_fault(self, topic: str) -> None:
        with self._lock:
            self._faults.pop(topic, None)

    def note_service(self, version: int, counts: ServiceCounts) -> None:
        """Add what a Target has done with a version since its last report."""
        with self._lock:
            self._end_period_if_due()
            self._period_counts += counts
            self._period_version = version
            if not counts.graded_blocks:
                return
            reports = self._service.setdefault(version, deque())
            reports.append(counts)
            while (
                sum(report.graded_blocks for report in reports) - reports[0].graded_blocks
                >= MAX_RECENT_BLOCKS
            ):
                reports.popleft()
            for old_version in sorted(self._service)[:-_MAX_CHANGES]:
                del self._service[old_version]

    def recent_service(self, version: int) -> ServiceCounts:
        """What a version has done in its latest steps, on all Targets together."""
        with self._lock:
            return sum(self._service.get(version, []), start=ServiceCounts())

    def _end_period_if_due(self) -> None:
        """Add a point to the history, if the period is over and had any traffic."""
        now = self._clock()
        if now - self._period_began_at < _HISTORY_PERIOD_S:
            return
        counts = self._period_counts
        if counts.decodes:
            from_drafter = counts.drafter_tokens / counts.decodes
            copied = counts.other_tokens / counts.decodes
            tokens_per_step = 1 + from_drafter + copied
            self._history.append(
                _checked_point(now, self._period_version, tokens_per_step, from_drafter, copied)
            )
        self._period_counts = ServiceCounts()
        self._period_began_at = now


def _checked_change(time: float, kind: str, version: int, reason: str) -> dict[str, Any]:
    return {"time": float(time), "kind": str(kind), "version": int(version), "reason": str(reason)}


def _checked_point(
    time: float, version: int, tokens_per_step: float, from_drafter: float, copied: float
) -> dict[str, Any]:
    return {
        "time": round(time),
        "version": int(version),
        "tokens_per_step": round(tokens_per_step, 2),
        "from_drafter": round(from_drafter, 2),
        "copied": round(copied, 2),
    }
