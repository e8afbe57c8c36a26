"""Each drafting method on real Ray. One server of a hybrid target changes its drafter under load."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import yaml

from leadout import LLM, SamplingParams
from tests.drafters import BLOCK_SIZE, make_pair
from tests.serving import BIN, eventually, finish, serving, with_faults

pytestmark = pytest.mark.slow

PROMPT = "A prompt that is longer than a page, and than a window too. " * 3
TEMPERATURE = 2  # so that the shared noise makes some of a random drafter's tokens right


def generate_inline(pair, prompt=PROMPT):
    params = SamplingParams(
        temperature=TEMPERATURE, seed=1, max_tokens=40, ignore_eos=True, block_size=BLOCK_SIZE
    )
    llm = LLM(pair.target, speculative_config=pair.speculative, max_model_len=512)
    return llm.generate(prompt, params)[0]


def assert_speculates_as_inline(server, pair):
    # A prompt that the target cannot have cached before its drafter was there.
    prompt = PROMPT[::-1]
    expected = generate_inline(pair, prompt)
    served = server.complete(BLOCK_SIZE, prompt, temperature=TEMPERATURE)
    assert served.choices[0].text == expected.text
    for key in "method", "drafted", "accepted":
        assert served.speculation[key] == getattr(expected.speculation, key)
    assert served.speculation["accepted"] > 0


def apply_drafter(server, config_path, pair, placement):
    tree = yaml.safe_load(config_path.read_text())
    tree["applications"][0]["args"]["speculative_config"] = pair.speculative | {"placement": placement}
    config_path.write_text(yaml.safe_dump(tree))
    subprocess.run([BIN / "leadout", "apply", config_path], check=True)
    if placement != "inline":
        eventually(lambda: all(target["drafter_connected"] for target in server.status()["targets"]))


@pytest.mark.timeout(1200)
def test_a_new_drafter_fails_no_request_and_changes_no_text(tmp_path):
    first = make_pair("mtp", "qwen3_5", tmp_path / "mtp")
    args = {"model": first.target, "max_model_len": 512, "speculative_config": first.speculative}
    expected = generate_inline(first).text
    done = Event()

    def keep_sending(server):
        while not done.wait(1):
            assert finish(server.complete(2, PROMPT, temperature=TEMPERATURE, stream=True))[0] == expected

    with serving(tmp_path, args, env=with_faults(tmp_path)) as server, ThreadPoolExecutor() as clients:
        assert_speculates_as_inline(server, first)
        load = clients.submit(keep_sending, server)
        try:
            for method, placement in [("medusa", "inline"), ("dflash", "shared"), ("eagle3", "shared")]:
                pair = make_pair(method, "qwen3_5", tmp_path / method)
                apply_drafter(server, tmp_path / "config.yaml", pair, placement)
                assert_speculates_as_inline(server, pair)
        finally:
            done.set()
        load.result()

        # A failover must rebuild the recurrent state and the drafter's hidden states too.
        pid = server.status()["targets"][0]["pid"]
        drafts = server.metric("spec_decode_num_drafts_total")
        with server.holding([pid], after_steps=8):
            stream = server.complete(BLOCK_SIZE, PROMPT, temperature=TEMPERATURE, stream=True)
            eventually(lambda: server.metric("spec_decode_num_drafts_total") > drafts)
            os.kill(pid, signal.SIGKILL)
        assert finish(stream)[0] == expected


def test_gemmas_assistant(tmp_path):
    pair = make_pair("assistant", "gemma4", tmp_path)
    args = {"model": pair.target, "max_model_len": 512, "speculative_config": pair.speculative}
    with serving(tmp_path, args) as server:
        assert_speculates_as_inline(server, pair)
