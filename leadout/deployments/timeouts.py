"""The timeouts and polling periods of the deployments."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timeouts:
    """How long the deployments wait for one another, in seconds."""

    # How long a Router waits for a Target to acknowledge a request, before it tries another.
    acknowledgement_s: float = 10.0
    # The pause between two tries at placing one request.
    retry_pause_s: float = 0.25
    # How often each end of a link sends a heartbeat.
    heartbeat_s: float = 1.0
    # How long a link may be silent before its other end counts as lost. It must exceed `heartbeat_s`.
    silence_s: float = 25.0
    # How long a Target that failed a request is ranked last.
    cool_down_s: float = 60.0
    # How long a quarantined request is held back, so that its acknowledgement leaves before it can crash.
    quarantine_delay_s: float = 0.25
    # How far a step may overrun its predicted time before the engine counts as hung.
    hang_grace_s: float = 20.0
    # The limit on a call that serves no request: to a replica for its status, or to the cluster's head.
    control_call_s: float = 4.0
    # How often a Target lists the Drafters while it has none, and while it has one.
    drafter_search_s: float = 0.5
    drafter_check_s: float = 3.0


DEFAULT_TIMEOUTS = Timeouts()
