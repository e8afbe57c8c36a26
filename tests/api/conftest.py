import pytest

from leadout import LLM
from leadout.api.service import KEEP_ALIVE_INTERVAL_S
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.resolved_config import ResolvedConfig
from tests.api.in_process import engine_backend, serve_in_process
from tests.api.scripted_backend import scripted_backend
from tests.real_models import chat_templates
from tests.tiny import TEMPLATE, byte_tokenizer, random_llama, save

THINKING_TEMPLATE = TEMPLATE + "{% if enable_thinking %}<think>{% endif %}"
# The logprobs are compared with those of transformers in float32.
SETTINGS = {"chat_template": THINKING_TEMPLATE, "cpu_activation_dtype": "float32"}
INFILL_TOKENS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]


def resolve(model, **settings):
    return ResolvedConfig.resolve(
        EngineSettings(model, served_model_name="tiny", **settings).for_device("cpu")
    )


@pytest.fixture(scope="package")
def server(target, drafter):
    """The API over a real engine, with a tiny random model and a drafter that is often right."""
    speculative = SpeculativeSettings(model=drafter, num_speculative_tokens=8)
    resolved = resolve(target, speculative_config=speculative, **SETTINGS)
    with serve_in_process(resolved, engine_backend) as server:
        yield server


@pytest.fixture(scope="package")
def llm(target):
    """The same model with no drafter and no server."""
    return LLM(target, **SETTINGS)


@pytest.fixture(scope="package")
def scripted_server(tmp_path_factory):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(INFILL_TOKENS, special_tokens=True)
    # A token is a byte, and Codex CLI's prompt has tens of thousands.
    model = random_llama(vocab_size=len(tokenizer), max_position_embeddings=1 << 17)
    folder = save(model, tmp_path_factory.mktemp("scripted"), tokenizer)
    resolved = resolve(folder, chat_template=str(chat_templates() / "qwen3.jinja"), max_model_len=1 << 17)
    with serve_in_process(resolved, scripted_backend) as server:
        yield server


@pytest.fixture
def scripted(scripted_server):
    """The API with Qwen3's chat template, over a backend that says what is in `backend.replies`."""
    scripted_server.backend.reset()
    scripted_server.service.keep_alive_interval_s = KEEP_ALIVE_INTERVAL_S
    return scripted_server
