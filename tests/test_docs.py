"""The manual against the code: its commands, configs, examples, links and file names."""

import json
import re
import shlex
from dataclasses import asdict, fields
from functools import cache
from importlib.util import find_spec
from itertools import dropwhile, groupby, takewhile
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml
from typer.main import get_command

import leadout
from leadout.api.bodies import ChatBody, CompletionBody, TokenizeBody
from leadout.cli import app
from leadout.cluster.environment import _SIGNPOST
from leadout.config import Config, RouterSettings
from leadout.config.settings import ARGS, Recording
from leadout.config.tree import IMPORT_PATH
from leadout.engine.config import SpeculativeSettings
from leadout.engine.reply import SpeculationReport
from leadout.errors import StartupError
from leadout.prompt_file import read_prompts
from leadout.tools.simulate.trace import read_trace

REPOSITORY = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in REPOSITORY.glob("docs/*.md"))]
CLI = get_command(app)
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
SOURCE_FOLDERS = ".ci", "benchmarks", "docs", "examples", "leadout", "monitoring", "tests"


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    """A config is then checked as it is where its drafter is out of reach."""
    monkeypatch.setattr("leadout.loader.hub._download", Mock(side_effect=StartupError("no hub")))


@cache
def text_of(page):
    return (REPOSITORY / page).read_text()


def blocks(page, language):
    return [body for name, body in FENCE.findall(text_of(page)) if name == language]


def prose(page):
    return FENCE.sub("", text_of(page))


def spans(page):
    """What is in backquotes, which may run over a line's end."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def commands(page):
    """The words of each command in the page's shell blocks, less its variables and its redirection."""
    for block in blocks(page, "sh"):
        for line in block.replace("\\\n", " ").splitlines():
            parts = groupby(shlex.split(line, comments=True), lambda word: word in ("|", "&&", ";"))
            for words in (words for is_separator, words in parts if not is_separator):
                named = dropwhile(lambda word: re.match(r"[A-Z_]+=", word), words)
                if command := [*takewhile(lambda word: not word.startswith((">", "&")), named)]:
                    yield command


def each(found):
    """A case for every item that `found` gives for any page, as (page, item)."""
    cases = [(page, item) for page in PAGES for item in found(page)]
    assert cases
    return pytest.mark.parametrize(
        ("page", "item"), cases, ids=[f"{Path(page).stem}: {str(item)[:60]}" for page, item in cases]
    )


def uses(program):
    """Finds what follows `program`, in shell blocks and in backquotes."""

    def found(page):
        lines = [*map(shlex.join, commands(page)), *spans(page)]
        return sorted({match[1] for line in lines if (match := re.match(rf"(?:\S*/)?{program} (.+)", line))})

    return found


def subcommand(words):
    command = CLI
    while words and hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    return command, words


def flags_of(command):
    if hasattr(command, "commands"):
        return {flag for each in command.commands.values() for flag in flags_of(each)}
    names = (name for option in command.params for name in (*option.opts, *option.secondary_opts))
    return {name for name in names if name.startswith("--")}


@each(lambda page: [shlex.join(words[1:]) for words in commands(page) if words[0] == "leadout"])
def test_a_command_line_parses(page, item):
    command, words = subcommand(shlex.split(item))
    assert {word for word in words if word.startswith("--")} <= flags_of(command)
    given = command.make_context(command.name, words).params  # which checks values and required options
    if command.name == "serve" and not given["config"]:
        args = {key: given[key] for key in ("model", "max_model_len", "quantization") if given[key]}
        speculative = json.loads(given["speculative_config"] or "{}")
        speculative |= {"model": given["draft_model"]} if given["draft_model"] else {}
        Config.load(None, args | ({"speculative_config": speculative} if speculative else {}))


@each(lambda page: sorted({span for span in spans(page) if span.startswith("leadout ")}))
def test_a_command_in_the_text_has_its_flags(page, item):
    for words in ([word.split("\\|")[side] for word in item.split()[1:]] for side in (0, -1)):
        command, rest = subcommand(words)
        assert {word for word in rest if word.startswith("--")} <= flags_of(command)


def test_the_flags_in_the_manual_are_those_of_the_commands():
    # Benchmarks names the flags of other programs too.
    ours = (span for page in PAGES if page != "docs/benchmarks.md" for span in spans(page))
    named = {span.split()[0] for span in ours if span.startswith("--") and "/" not in span}
    anywhere = {flag for page in PAGES for flag in re.findall(r"--[\w-]+", text_of(page))}
    assert not named - flags_of(CLI)
    # One form of a switch is enough.
    assert not {flag for flag in flags_of(CLI) if {flag, f"--no-{flag[2:]}"}.isdisjoint(anywhere)}


@each(uses("make"))
def test_a_make_target_and_its_variables_exist(page, item):
    makefile = text_of("Makefile")
    for word in shlex.split(item):
        name, is_variable, _ = word.partition("=")
        assert f"$({name})" in makefile if is_variable else re.search(rf"^{name}:", makefile, re.MULTILINE)


@each(uses("python -m"))
def test_a_module_can_be_run(page, item):
    spec = find_spec(name := item.split()[0])
    assert spec
    if spec.submodule_search_locations:
        assert find_spec(f"{name}.__main__")
    else:
        assert '__name__ == "__main__"' in Path(spec.origin).read_text()


def whole_config(part):
    """Puts a piece of a config where it belongs."""
    match part:
        case {"user_config": _}:
            return whole_config([{"name": "Router", **part}])
        case [*deployments] | {"deployments": deployments}:
            args = {"model": "target", "speculative_config": {"model": "drafter"}}
            return {"applications": [{"import_path": IMPORT_PATH, "args": args, "deployments": deployments}]}
    return part


@each(lambda page: [part for block in blocks(page, "yaml") for part in block.split("---\n")])
def test_a_config_is_valid(page, item, tmp_path):
    part = yaml.safe_load(item)
    whole = whole_config(part)
    (file := tmp_path / "config.yaml").write_text(item if whole is part else yaml.safe_dump(whole))
    assert Config.load(file).settings.model in (*item.split(), "target")


def with_tiny_models(code, target, drafter):
    code = re.sub(r'(LLM\(\s*)"[^"]+"', rf'\1"{target}"', code)
    return re.sub(r'("model": )"[^"]+"', rf'\1"{drafter}"', code)


@each(lambda page: [block for block in blocks(page, "python") if "OpenAI(" not in block])
def test_a_python_example_runs(page, item, target, drafter):
    names = {} if "import leadout" in item else {"leadout": leadout, "llm": leadout.LLM(target)}
    exec(compile(with_tiny_models(item, target, drafter), page, "exec"), names)
    reply = names.get("reply") or names["llm"].generate("Hi")[0]
    assert reply.token_ids and reply.finish_reason in ("stop", "length")


@each(lambda page: [block for block in blocks(page, "python") if "OpenAI(" in block])
def test_a_client_example_suits_the_default_server(page, item, monkeypatch, capsys):
    monkeypatch.setattr("openai.OpenAI", client := Mock())
    create = client.return_value.chat.completions.create
    create.return_value = [Mock(choices=[Mock(**{"delta.content": text})]) for text in ("Hi", None)]
    exec(compile(item, page, "exec"), {})
    body, config = ChatBody(**create.call_args.kwargs), Config.load(REPOSITORY / "ray_config.yaml")
    assert client.call_args.kwargs["base_url"] == "http://{host}:{port}/v1".format(
        **config.tree["http_options"]
    )
    assert (body.model, body.model_extra, capsys.readouterr().out) == (config.settings.model_name, {}, "Hi")


def test_the_sample_recording_trace_and_report_have_the_real_formats(tmp_path):
    (recording,), (trace,) = blocks("docs/training.md", "json"), blocks("docs/simulate.md", "csv")
    (tmp_path / "traffic.jsonl").write_text(json.dumps(json.loads(recording)))
    ((_, body),) = read_prompts(tmp_path / "traffic.jsonl")
    assert not ChatBody(**body).model_extra
    (tmp_path / "trace.csv").write_text(trace)
    assert len(read_trace(tmp_path / "trace.csv")) == trace.count("\n") - 1
    report = json.loads(f"{{{blocks('docs/api.md', 'json')[0]}}}")["speculation"]
    assert asdict(SpeculationReport(**report)) == report


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("docs/configuration.md", [*ARGS, *RouterSettings.model_fields]),
        ("docs/configuration.md", [field.name for field in fields(SpeculativeSettings)]),
        ("docs/training.md", [*Recording.model_fields]),
        ("docs/python.md", [field.name for field in fields(leadout.SamplingParams)]),
        ("docs/python.md", [field.name for field in fields(leadout.Completion)]),
        ("docs/api.md", [*ChatBody.model_fields, *CompletionBody.model_fields, *TokenizeBody.model_fields]),
    ],
)
def test_every_key_is_documented(page, names):
    assert not {*names} - {*spans(page)}


def test_the_stored_formats_have_the_versions_that_are_listed():
    rows = re.findall(
        r"^\|[^|]+\| (\d+) \|[^|]+\| `(\S+)\.py` \|", prose("docs/contributing.md"), re.MULTILINE
    )
    listed = {f"leadout.{path.replace('/', '.')}": int(version) for version, path in rows}
    declared = {"leadout.cluster.environment": int(re.search(r"\d+", _SIGNPOST)[0])}
    for path in REPOSITORY.glob("leadout/**/*.py"):
        if match := re.search(r"^(?:FORMAT_|_)?VERSION = (\d+)", path.read_text(), re.MULTILINE):
            declared[".".join(path.relative_to(REPOSITORY).with_suffix("").parts)] = int(match[1])
    assert listed == declared


def links(page):
    return [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        path = (REPOSITORY / page).parent / name if name else REPOSITORY / page
        return path.exists() and (not anchor or anchor in anchors(path))

    assert not [link for link in links(page) if not resolves(link)]


def test_the_readme_lists_every_page():
    assert not {*PAGES[1:]} - {*links("README.md")}


@cache
def source_paths():
    """Each starts with a slash, and a folder's ends with one."""
    inside = (path for folder in SOURCE_FOLDERS for path in (REPOSITORY / folder).rglob("*"))
    paths = [*REPOSITORY.iterdir(), *inside]
    return [f"/{path.relative_to(REPOSITORY).as_posix()}{'/' * path.is_dir()}" for path in paths]


def files_named(page):
    """A name may leave out its first folders. A reader's own files, like config.yaml, do not count."""
    words = {*" ".join(spans(page)).split(), *(word for words in commands(page) for word in words)}
    shipped = rf"({'|'.join(map(re.escape, SOURCE_FOLDERS))})/[\w./]*|ray_config\w*\.yaml"
    names = (word.rpartition("=")[2] for word in words)
    return sorted(name for name in names if re.fullmatch(rf"\w[\w/]*(\.py|\.toml|/)|{shipped}", name))


@pytest.mark.parametrize("page", PAGES)
def test_the_files_that_are_named_exist(page):
    found = {
        name: [path for path in source_paths() if path.endswith(f"/{name}")] for name in files_named(page)
    }
    assert not [name for name, paths in found.items() if not paths]
    if page in ("docs/architecture.md", "docs/contributing.md"):  # a reader goes looking for these
        assert not [name for name, paths in found.items() if name.endswith(".py") and len(paths) > 1]
