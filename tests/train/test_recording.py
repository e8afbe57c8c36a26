"""The Router's recording, and the whole loop on a running server: record, train, switch."""

import json
import subprocess
import threading
from types import SimpleNamespace

import pytest
import yaml

from leadout.api import recorder
from leadout.api.protocols.chat_completions import ChatBody
from leadout.api.protocols.completions import CompletionBody
from leadout.api.recorder import Recorder
from leadout.config import router_settings
from leadout.engine.request import Request, Sampling
from leadout.errors import StartupError
from leadout.prompt_file import read_prompts, stream_prompts
from tests.serving import BIN, eventually, serving
from tests.train.conftest import bodies

REPLY = SimpleNamespace(request=Request([1], 2, Sampling(1.0, 0, 1.0, 77)), text="a\n猫", tokens=[5, 6])
CHAT = {
    "messages": [{"role": "user", "content": 'one\ntwo "\u2028'}],
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
}


def record(body, times=1, **settings):
    writer = Recorder("the-model")
    writer.settings = router_settings({"record": settings} if settings else {}).record
    for _ in range(times):
        writer.offer(body.to_request(), REPLY)
        writer.backlog.join()


def test_a_line_is_the_request_and_its_reply_and_only_its_owner_can_read_it(tmp_path):
    path = tmp_path / "t.jsonl"
    path.write_text('{"cut sh')
    record(ChatBody.model_validate(CHAT | {"user": "someone", "cache_salt": "secret"}), path=str(path))
    record(CompletionBody(prompt=["first", "second"], stream=True), path=str(path))
    faults = []
    chat, completion = stream_prompts(path, faults.append)
    assert (chat.body, completion.body, len(faults)) == (CHAT, {"prompt": "first"}, 1)
    assert chat.reply == {"version": 1, "model": "the-model", "seed": 77, "text": "a\n猫", "tokens": [5, 6]}
    assert path.stat().st_mode & 0o777 == 0o600 and "secret" not in path.read_text()


def test_a_null_limit_leaves_the_other_in_force(tmp_path):
    record(ChatBody(**CHAT, max_tokens=5, max_completion_tokens=None), path=str(tmp_path / "t.jsonl"))
    assert read_prompts(tmp_path / "t.jsonl") == [("", CHAT | {"max_tokens": 5})]


def test_it_is_off_by_default_and_can_take_a_sample(tmp_path):
    assert router_settings({}).record is None
    recorder.random.seed(0)
    record(CompletionBody(prompt="a"), 400, path=str(tmp_path / "t.jsonl"), fraction=0.25)
    assert 70 < len(read_prompts(tmp_path / "t.jsonl")) < 130


def test_routers_that_share_a_file_share_its_cap(tmp_path, caplog):
    path = tmp_path / "t.jsonl"
    settings = {"path": str(path), "max_megabytes": 0.01}
    body = CompletionBody(prompt="a")
    routers = [threading.Thread(target=record, args=(body, 100), kwargs=settings) for _ in range(3)]
    for router in routers:
        router.start()
    for router in routers:
        router.join()
    assert len(read_prompts(path)) == 10_000 // len(path.read_bytes().splitlines(keepends=True)[0])
    assert 1 <= caplog.text.count("max_megabytes") <= 3


def test_a_stuck_or_broken_disk_costs_only_the_recording(tmp_path, monkeypatch, caplog):
    record(CompletionBody(prompt="a"), 3, path=str(tmp_path))
    assert caplog.text.count("Not recording") == 1
    stuck = threading.Event()
    written = []

    def append_slowly(_, line):
        stuck.wait()
        written.append(line)

    monkeypatch.setattr(recorder, "_append", append_slowly)
    writer = Recorder("m")
    writer.settings = router_settings({"record": {"path": str(tmp_path / "t")}}).record
    request = CompletionBody(prompt="a").to_request()
    for _ in range(1000):
        writer.offer(request, REPLY)
    stuck.set()
    writer.backlog.join()
    assert len(written) in (64, 65)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"path": "t.jsonl"}, "absolute"),
        ({"path": "/t", "fraction": 2}, "record.fraction"),
        ({"path": "/t", "max_megabyte": 2}, "Did you mean max_megabytes"),
        ({"fraction": 1}, "record.path"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(StartupError, match=message):
        router_settings({"record": settings})


@pytest.mark.slow
def test_record_train_and_switch_with_no_failed_request_and_no_changed_text(learnable_target, tmp_path):
    def leadout(*words):
        result = subprocess.run([BIN / "leadout", *words], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def ask(body):
        status, text = server.call("/v1/completions", body)
        assert status == 200, text
        return json.loads(text)["choices"][0]["text"], json.loads(text)["speculation"]

    path, asked = tmp_path / "traffic.jsonl", bodies(48)
    router = {"user_config": {"policy": "fixed", "record": {"path": str(path)}}}
    with serving(tmp_path, {"model": learnable_target}, Router=router) as server:
        texts = [ask(body)[0] for body in asked]
        eventually(lambda: path.read_text().count("\n") == len(asked))
        assert [line.reply["text"] for line in stream_prompts(path, pytest.fail)] == texts
        config, out = tmp_path / "config.yaml", tmp_path / "out"
        said = leadout("train", "--config", config, "--prompts", path, "--out", out, "--max-minutes", "0.7")
        tree = yaml.safe_load(config.read_text())
        tree["applications"][0]["args"] |= yaml.safe_load(said[said.index("speculative_config:") :])
        config.write_text(yaml.safe_dump(tree))
        with subprocess.Popen([BIN / "leadout", "apply", config, "--yes"]) as applying:
            while applying.poll() is None:
                assert ask(asked[1])[0] == texts[1]
                threading.Event().wait(0.5)
        assert applying.returncode == 0
        eventually(lambda: ask(asked[0])[1]["method"] == "dflash" and ask(asked[0])[1]["accepted"])
        assert [ask(body)[0] for body in asked] == texts
