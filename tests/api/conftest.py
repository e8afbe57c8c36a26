import os

import pytest

from leadout import LLM
from tests.serving import serving
from tests.tiny import TEMPLATE

TABLE = [{"max_depth": 1, "block_size": 8}, {"max_depth": 3, "block_size": 3}]
THINKING_TEMPLATE = TEMPLATE + "{% if enable_thinking %}<think>{% endif %}"


@pytest.fixture(scope="package")
def server(tmp_path_factory, target, drafter):
    args = {"model": target, "speculative_config": {"model": drafter}, "chat_template": THINKING_TEMPLATE}
    router = {"user_config": {"policy": "table", "table": TABLE, "cors_origins": ["https://app.example"]}}
    folder, env = tmp_path_factory.mktemp("server"), os.environ | {"LEADOUT_API_KEY": "open-sesame"}
    with serving(folder, args, "--num-gpus", "0", env=env, Router=router) as server:
        yield server


@pytest.fixture(scope="package")
def llm(target):
    return LLM(target, chat_template=THINKING_TEMPLATE)
