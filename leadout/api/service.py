"""Everything that the routes share."""

from starlette.types import Scope

from leadout.api.access import Access
from leadout.api.backend import Backend, Monitor
from leadout.api.metrics import Metrics
from leadout.api.preprocessor import Preprocessor
from leadout.api.recorder import Recorder
from leadout.api.request_log import Failure, RequestLog
from leadout.api.request_stats import RequestStats
from leadout.api.tracing import RequestTracer
from leadout.engine.resolved_config import ResolvedConfig

# Well under the 60 s after which proxies commonly cut a silent connection.
KEEP_ALIVE_INTERVAL_S = 10.0


class ApiService:
    """The state of one API server: its model, its backend, and what it keeps of the requests it serves."""

    def __init__(self, resolved: ResolvedConfig, backend: Backend, monitor: Monitor, access: Access) -> None:
        settings = resolved.settings
        self.backend = backend
        self.monitor = monitor
        self.access = access
        self.preprocessor = Preprocessor(resolved)
        self.metrics = Metrics(settings.model_name, settings.largest_block)
        self.request_log = RequestLog()
        self.tracer = RequestTracer()
        self.recorder = Recorder(settings.model)
        self.max_concurrent_choices = settings.max_num_seqs
        self.keep_alive_interval_s = KEEP_ALIVE_INTERVAL_S

    def request_stats(self, scope: Scope) -> RequestStats:
        """Start to follow an HTTP request, for the metrics, the log and the trace."""
        return RequestStats(scope, self.metrics, self.request_log, self.tracer)

    def record_refusal(self, scope: Scope, failure: Failure) -> None:
        """Count and log a request that was refused before it reached its route."""
        self.request_stats(scope).record_failure(failure)
