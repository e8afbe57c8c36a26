"""Each method served through Ray. One server of a hybrid target changes its drafter under load."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import yaml

from leadout import LLM, SamplingParams
from tests.drafters import GUESSES, make_pair
from tests.serving import BIN, eventually, finish, serving, with_faults

pytestmark = pytest.mark.slow
PROMPT = "A prompt that is longer than a page, and than a window too. " * 3
HOT = {"temperature": 2, "prompt": PROMPT}  # so that the shared noise makes some random guesses right


def inline(pair, prompt=PROMPT, max_tokens=40):
    params = SamplingParams(temperature=2, seed=1, max_tokens=max_tokens, ignore_eos=True, block_size=GUESSES)
    llm = LLM(pair.target, speculative_config=pair.speculative, max_model_len=512)
    return llm.generate(prompt, params)[0]


def assert_guesses_as_inline(server, pair):
    """With a prompt that the target cannot have cached before its drafter was there."""
    expected, served = inline(pair, PROMPT[::-1]), server.complete(GUESSES, PROMPT[::-1], temperature=2)
    assert served.choices[0].text == expected.text
    for key in "method", "drafted", "accepted":
        assert served.speculation[key] == getattr(expected.speculation, key)
    assert served.speculation["accepted"] > 0


@pytest.mark.timeout(1200)
def test_a_new_drafter_fails_no_request_and_changes_no_text(tmp_path):
    first = make_pair("mtp", "qwen3_5", tmp_path / "mtp")
    args = {"model": first.target, "max_model_len": 512, "speculative_config": first.speculative}
    with serving(tmp_path, args, env=with_faults(tmp_path)) as server, ThreadPoolExecutor() as pool:
        assert_guesses_as_inline(server, first)
        expected, done = inline(first).text, Event()

        def client():
            while not done.wait(1):
                assert finish(server.complete(2, stream=True, **HOT))[0] == expected

        load, tree = pool.submit(client), yaml.safe_load((file := tmp_path / "config.yaml").read_text())
        try:
            for kind in "medusa", "dflash", "eagle3":
                placement = {"placement": "inline" if kind == "medusa" else "shared"}
                pair = make_pair(kind, "qwen3_5", tmp_path / kind)
                tree["applications"][0]["args"]["speculative_config"] = pair.speculative | placement
                file.write_text(yaml.safe_dump(tree))
                subprocess.run([BIN / "leadout", "apply", file], check=True)
                if kind != "medusa":
                    eventually(lambda: all(each["drafter_connected"] for each in server.status()["targets"]))
                assert_guesses_as_inline(server, pair)
        finally:
            done.set()
        load.result()

        stream = server.complete(GUESSES, stream=True, max_tokens=300, **HOT)
        begun = "".join(next(stream).choices[0].text for _ in range(5))
        os.kill(server.status()["targets"][0]["pid"], signal.SIGKILL)
        assert begun + finish(stream)[0] == inline(pair, max_tokens=300).text


def test_gemmas_assistant(tmp_path):
    pair = make_pair("assistant", "gemma4", tmp_path)
    args = {"model": pair.target, "max_model_len": 512, "speculative_config": pair.speculative}
    with serving(tmp_path, args) as server:
        assert_guesses_as_inline(server, pair)
