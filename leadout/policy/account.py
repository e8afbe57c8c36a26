"""The account that `auto` keeps against bypass, and the budget for its probes."""

from enum import Enum, auto

PROBE_TIME_SHARE = 0.005  # of the time: what probes may take, and all that `auto` may go on losing

# These are in steps of plain decoding, so that they suit any hardware.
_OPENING_BALANCE = 8.0  # for bad luck
_MAX_BALANCE = 32.0  # so that old gains do not pay for a long run of losses
_BALANCE_TO_RESUME = 0.5
_BALANCE_TO_PROBE = 1.0
_MIN_PROBE_COST = 0.25

_GAIN_LEARNING_RATE = 0.1


class Probe(Enum):
    """A step that is planned in order to learn, and not to be fast."""

    BYPASS = auto()  # no draft tokens, to time what speculation is compared with
    HOPEFUL = auto()  # as if every doubt about costs and acceptance were resolved in its favour


class Account:
    """Adds up the seconds that speculation has saved and lost, and backs off when it is behind bypass.

    The balance also earns `PROBE_TIME_SHARE` of all time, which is what ends a back-off. So however wrong the
    planner's forecasts are, it loses no more than that share and its opening balance.
    """

    def __init__(self) -> None:
        self.is_backed_off = False
        self._balance_s: float | None = None  # until a step has shown how long one takes
        self._invested_s = 0.0  # in the drafter's prefill, and not yet charged to the balance
        self._plain_s = 0.0
        self._usual_gain_s = 0.0  # of a step that is no probe
        self._probe_debt_s = 0.0
        self._last_probe = Probe.HOPEFUL

    def invest(self, seconds: float) -> None:
        """Add time that only later steps can win back. `note_step` charges it as the replies go on."""
        self._invested_s += seconds

    def note_step(self, seconds: float, plain_s: float, gain_s: float, progress: float) -> None:
        """Add a step that took `seconds`, and put speculation `gain_s` further ahead of bypass.

        `plain_s` is what a step of plain decoding takes at this load. `progress` is the fraction of a typical
        reply that the step gave each request.
        """
        if self._balance_s is None:
            self._balance_s = _OPENING_BALANCE * plain_s
            self._probe_debt_s = _MIN_PROBE_COST * plain_s
        charged_s = self._invested_s * min(progress, 1.0)
        self._invested_s -= charged_s
        earned_s = PROBE_TIME_SHARE * seconds
        # Gains are kept for as long as there is an investment that they must cover.
        limit_s = max(_MAX_BALANCE * plain_s + self._invested_s, self._balance_s)
        self._balance_s = min(self._balance_s + gain_s - charged_s + earned_s, limit_s)
        self._probe_debt_s = max(self._probe_debt_s - earned_s, 0.0)
        self._usual_gain_s += _GAIN_LEARNING_RATE * (gain_s - self._usual_gain_s)
        self._plain_s = plain_s

        if self._balance_s < 0:
            self.is_backed_off = True
        elif self._balance_s >= _BALANCE_TO_RESUME * plain_s:
            self.is_backed_off = False

    def start_probe(self, is_speculating: bool) -> Probe | None:
        """Return the kind of probe that the next step should be, if the last one has been paid for."""
        if self._balance_s is None or self._probe_debt_s > 0:
            return None
        if self._balance_s < _BALANCE_TO_PROBE * self._plain_s:
            return None
        self._probe_debt_s = _MIN_PROBE_COST * self._plain_s
        if is_speculating and self._last_probe is Probe.HOPEFUL:
            self._last_probe = Probe.BYPASS
        else:
            self._last_probe = Probe.HOPEFUL
        return self._last_probe

    def end_probe(self, gain_s: float) -> None:
        """Charge the probes' budget with how far a probe's gain fell short of a usual step's."""
        self._probe_debt_s = max(self._probe_debt_s, max(self._usual_gain_s, 0.0) - gain_s)
