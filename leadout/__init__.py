"""An OpenAI-compatible LLM server whose speculative decoding never changes the text."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from leadout.cluster.app import build_app
    from leadout.engine.completion import Completion
    from leadout.engine.llm import LLM
    from leadout.engine.sampling_params import SamplingParams
    from leadout.errors import InvalidRequestError, LeadoutError, StartupError
    from leadout.structured_output.params import StructuredOutputsParams

__all__ = [
    "LLM",
    "Completion",
    "InvalidRequestError",
    "LeadoutError",
    "SamplingParams",
    "StartupError",
    "StructuredOutputsParams",
    "build_app",
]

# Each name is imported on first use, because Serve's controller loads this package without torch,
# and LLM runs without Ray.
_MODULE_BY_NAME = {
    "LLM": "leadout.engine.llm",
    "Completion": "leadout.engine.completion",
    "LeadoutError": "leadout.errors",
    "InvalidRequestError": "leadout.errors",
    "StartupError": "leadout.errors",
    "SamplingParams": "leadout.engine.sampling_params",
    "StructuredOutputsParams": "leadout.structured_output.params",
    "build_app": "leadout.cluster.app",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'leadout' has no attribute {name!r}")
    module = import_module(_MODULE_BY_NAME[name])
    return getattr(module, name)
