"""LangChain, lm-evaluation-harness and Schemathesis, unchanged. `make test-all` installs them."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from leadout import SamplingParams
from leadout.engine.config import SpeculativeSettings
from tests.api.conftest import THINKING_TEMPLATE, resolve
from tests.api.in_process import engine_backend, serve_in_process
from tests.api.programs import client_program
from tests.serving import eventually
from tests.tiny import byte_tokenizer, random_llama, save

pytestmark = pytest.mark.slow


def test_langchain(server, llm):
    no_thinking = json.dumps({byte_tokenizer().encode("k")[0]: -100})
    script = Path(__file__).parent / "client_scripts" / "with_langchain.py"
    command = [client_program("python"), script, f"{server.url}/v1", server.key, no_thinking]
    answers = json.loads(subprocess.check_output(command))
    (expected,) = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(seed=1, max_tokens=20))
    assert answers["whole"] == answers["streamed"] == expected.text
    (call,) = answers["calls"]
    assert call["name"] == "switch" and isinstance(call["args"]["on"], bool)
    greedy = SamplingParams(temperature=0, max_tokens=9)
    assert answers["batch"] == [reply.text for reply in llm.generate(["Once", "Twice"], greedy)]


def test_lm_evaluation_harness(server, target, llm, tmp_path):
    rows = [{"question": f"Is {n} odd?", "answer": n % 2} for n in range(6)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    shared |= {"test_split": "test", "doc_to_text": "question"}
    pick = {"output_type": "multiple_choice", "doc_to_choice": ["no", "yes"], "doc_to_target": "answer"}
    write = {"output_type": "generate_until", "doc_to_target": "question"}
    write["generation_kwargs"] = {"until": ["\n"], "max_gen_toks": 8, "do_sample": False}
    for name, task, metric in ("pick", pick, "acc"), ("write", write, "exact_match"):
        task = shared | task | {"task": name, "metric_list": [{"metric": metric}]}
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(task))
    options = "--model local-completions --tasks pick,write --include_path . --batch_size 4 --log_samples"
    model = f"model=tiny,tokenizer={target},base_url={server.url}/v1/completions"
    subprocess.run(
        [client_program("lm_eval"), *options.split(), "--model_args", model, "--output_path", "out"],
        cwd=tmp_path,
        env=os.environ | {"OPENAI_API_KEY": server.key, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"},
        check=True,
    )

    def samples(task):
        (path,) = tmp_path.glob(f"out/*/samples_{task}_*.jsonl")
        lines = path.read_text().split("\n")[:-1]
        assert len(lines) == len(rows)
        return map(json.loads, lines)

    oracle = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    for sample in samples("pick"):
        for answer, (logprob, _) in zip([" no", " yes"], sample["filtered_resps"], strict=True):
            tokens = torch.tensor(byte_tokenizer().encode(sample["doc"]["question"] + answer))
            truth = oracle(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
            assert float(logprob) == pytest.approx(truth[-len(answer) :].sum().item(), abs=0.05)
    for sample in samples("write"):
        (expected,) = llm.generate(
            sample["doc"]["question"], SamplingParams(temperature=0, max_tokens=8, stop="\n")
        )
        assert sample["filtered_resps"] == [expected.text]


@pytest.fixture
def terse_server(drafter, tmp_path):
    """The API over a real engine whose replies have 8 tokens, unless a request gives its own limit."""
    model = random_llama().bfloat16()
    model.generation_config.max_new_tokens = 8
    speculative = SpeculativeSettings(model=drafter, num_speculative_tokens=8)
    folder = save(model, tmp_path / "model")
    resolved = resolve(folder, speculative_config=speculative, chat_template=THINKING_TEMPLATE)
    assert resolved.limits.defaults["max_tokens"] == 8
    with serve_in_process(resolved, engine_backend) as server:
        yield server


def test_schemathesis_finds_no_server_error(terse_server, tmp_path):
    server = terse_server  # or most of the time would go on the long replies to hundreds of valid bodies
    options = "--checks not_a_server_error --max-examples 45 --seed 1 --request-timeout 120 --no-color"
    command = [client_program("schemathesis"), "run", f"{server.url}/openapi.json", *options.split()]
    subprocess.run([*command, "--header", f"Authorization: Bearer {server.key}"], cwd=tmp_path, check=True)
    eventually(server.idle)
    assert server.call("/health")[0] == 200
    assert server.metric("request_failure_total", reason="error") == 0
