"""Checks the manual against the code: its commands, configs, examples, links and file names."""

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
from leadout.api.key_file import parse_key_file
from leadout.api.protocols.anthropic.messages_body import MessagesBody
from leadout.api.protocols.chat_completions import ChatBody
from leadout.api.protocols.completions import CompletionBody
from leadout.api.protocols.responses.responses_body import ResponsesBody
from leadout.api.protocols.tokenization import TokenizeBody
from leadout.cli import app
from leadout.cluster.flags import ConfigSource, engine_flag_types
from leadout.config import Config, RouterSettings, SystemConfig
from leadout.config.schema import IMPORT_PATH
from leadout.config.settings import ARGS, LearningControl, Recording
from leadout.engine.config import LearnSettings, SpeculativeSettings
from leadout.engine.speculation_report import SpeculationReport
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
    """Make every download fail, so that a config is checked without reading its drafter."""
    monkeypatch.setattr("leadout.loader.download.snapshot", Mock(side_effect=StartupError("no hub")))


@cache
def text_of(page):
    return (REPOSITORY / page).read_text()


def blocks(page, language):
    return [body for name, body in FENCE.findall(text_of(page)) if name == language]


def prose(page):
    return FENCE.sub("", text_of(page))


def spans(page):
    """Return the inline code spans of a page, each on one line."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def commands(page):
    """Yield the words of each command in the page's shell blocks, without variables and redirections."""
    for block in blocks(page, "sh"):
        for line in block.replace("\\\n", " ").splitlines():
            parts = groupby(shlex.split(line, comments=True), lambda word: word in ("|", "&&", ";"))
            for is_separator, words in parts:
                after_variables = dropwhile(lambda word: re.match(r"[A-Z_]+=", word), words)
                command = list(takewhile(lambda word: not word.startswith((">", "&")), after_variables))
                if command and not is_separator:
                    yield command


def for_every(find_items):
    """Parametrize a test with (page, item), for every item that `find_items` gives for any page."""
    cases = [(page, item) for page in PAGES for item in find_items(page)]
    assert cases
    return pytest.mark.parametrize(
        ("page", "item"), cases, ids=[f"{Path(page).stem}: {str(item)[:60]}" for page, item in cases]
    )


def uses(program):
    """Return a function that finds the arguments of `program` in a page's shell blocks and code spans."""

    def find_arguments(page):
        lines = [shlex.join(words) for words in commands(page)] + spans(page)
        matches = [re.match(rf"(?:\S*/)?{program} (.+)", line) for line in lines]
        return sorted({match[1] for match in matches if match})

    return find_arguments


def subcommand(words):
    """Return the subcommand that the first words name, and the words that are left."""
    command = CLI
    while words and hasattr(command, "commands") and not words[0].startswith("--"):
        command = command.commands[words[0]]
        words = words[1:]
    return command, words


def flags_of(command):
    """Return the long flags of a command and of all its subcommands."""
    flags = set()
    for option in command.params:
        flags.update(name for name in option.opts + option.secondary_opts if name.startswith("--"))
    for child in getattr(command, "commands", {}).values():
        flags.update(flags_of(child))
    return flags


@for_every(lambda page: [shlex.join(words[1:]) for words in commands(page) if words[0] == "leadout"])
def test_a_command_line_parses(page, item):
    command, words = subcommand(shlex.split(item))
    assert {word for word in words if word.startswith("--")} <= flags_of(command)
    given = command.make_context(command.name, words).params  # which checks values and required options
    if command.name in ("serve", "check"):
        engine_flags = {key: given[key] for key in engine_flag_types()}
        source = ConfigSource.from_command_line(given["config"], engine_flags)
        if source.path is None:
            source.load()


@for_every(lambda page: sorted({span for span in spans(page) if span.startswith("leadout ")}))
def test_a_command_in_the_text_has_its_flags(page, item):
    for alternative in 0, -1:  # as in `leadout render cluster|kuberay`
        words = [word.split("\\|")[alternative] for word in item.split()[1:]]
        command, rest = subcommand(words)
        assert {word for word in rest if word.startswith("--")} <= flags_of(command)


def test_the_flags_in_the_manual_are_those_of_the_commands():
    # Benchmarks names the flags of other programs too.
    ours = (span for page in PAGES if page != "docs/benchmarks.md" for span in spans(page))
    named = {span.split()[0] for span in ours if span.startswith("--") and "/" not in span}
    anywhere = {flag for page in PAGES for flag in re.findall(r"--[\w-]+", text_of(page))}
    assert not named - flags_of(CLI)
    # The manual says that every key of `args` is a flag, and test_every_key_is_documented covers the keys.
    key_flags = {"--" + key.replace("_", "-") for key in ARGS}
    documented = anywhere | key_flags | {f"--no-{flag[2:]}" for flag in key_flags}
    # One form of a switch is enough.
    assert not {flag for flag in flags_of(CLI) if {flag, f"--no-{flag[2:]}"}.isdisjoint(documented)}


@for_every(uses("make"))
def test_a_make_target_and_its_variables_exist(page, item):
    makefile = text_of("Makefile")
    for word in shlex.split(item):
        name, is_variable, _ = word.partition("=")
        if is_variable:
            assert f"$({name})" in makefile
        else:
            assert re.search(rf"^{name}:", makefile, re.MULTILINE)


@for_every(uses("python -m"))
def test_a_module_can_be_run(page, item):
    name = item.split()[0]
    spec = find_spec(name)
    assert spec
    if spec.submodule_search_locations:
        assert find_spec(f"{name}.__main__")
    else:
        assert '__name__ == "__main__"' in Path(spec.origin).read_text()


def whole_config(part):
    """Wrap a fragment of a config, such as a list of deployments, in a whole one."""
    match part:
        case {"user_config": _}:
            return whole_config([{"name": "Router", **part}])
        case [*deployments] | {"deployments": deployments}:
            args = {"model": "target", "speculative_config": {"model": "drafter"}}
            return {"applications": [{"import_path": IMPORT_PATH, "args": args, "deployments": deployments}]}
    return part


@for_every(lambda page: [part for block in blocks(page, "yaml") for part in block.split("---\n")])
def test_a_config_is_valid(page, item, tmp_path):
    part = yaml.safe_load(item)
    if "keys" in part:
        assert len(parse_key_file(item.encode(), page)) == len(part["keys"])
        return
    whole = whole_config(part)
    file = tmp_path / "config.yaml"
    file.write_text(item if whole is part else yaml.safe_dump(whole))
    for config in SystemConfig.load(file).models:
        assert config.settings.model in (*item.split(), "target")


def with_tiny_models(code, target, drafter):
    code = re.sub(r'(LLM\(\s*)"[^"]+"', rf'\1"{target}"', code)
    return re.sub(r'("model": )"[^"]+"', rf'\1"{drafter}"', code)


@for_every(lambda page: [block for block in blocks(page, "python") if "OpenAI(" not in block])
def test_a_python_example_runs(page, item, target, drafter):
    names = {} if "import leadout" in item else {"leadout": leadout, "llm": leadout.LLM(target)}
    exec(compile(with_tiny_models(item, target, drafter), page, "exec"), names)
    reply = names.get("reply") or names["llm"].generate("Hi")[0]
    assert reply.token_ids and reply.finish_reason in ("stop", "length")


@for_every(lambda page: [block for block in blocks(page, "python") if "OpenAI(" in block])
def test_a_client_example_suits_the_default_server(page, item, monkeypatch, capsys):
    client = Mock()
    monkeypatch.setattr("openai.OpenAI", client)
    create = client.return_value.chat.completions.create
    create.return_value = [Mock(choices=[Mock(**{"delta.content": text})]) for text in ("Hi", None)]
    exec(compile(item, page, "exec"), {})
    body = ChatBody(**create.call_args.kwargs)
    config = Config.load(REPOSITORY / "ray_config.yaml")
    assert client.call_args.kwargs["base_url"] == "http://{host}:{port}/v1".format(**config.http_options)
    assert body.model == config.settings.model_name
    assert body.model_extra == {}
    assert capsys.readouterr().out == "Hi"


def test_the_sample_recording_trace_and_report_have_the_real_formats(tmp_path):
    (recording,) = blocks("docs/training.md", "json")
    (trace,) = blocks("docs/simulate.md", "csv")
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
        ("docs/training.md", list(Recording.model_fields)),
        (
            "docs/learning.md",
            [*LearningControl.model_fields, *(field.name for field in fields(LearnSettings))],
        ),
        ("docs/python.md", [field.name for field in fields(leadout.SamplingParams)]),
        ("docs/python.md", [field.name for field in fields(leadout.Completion)]),
        ("docs/api.md", [*ChatBody.model_fields, *CompletionBody.model_fields, *TokenizeBody.model_fields]),
        ("docs/api.md", [*ResponsesBody.model_fields, *MessagesBody.model_fields]),
    ],
)
def test_every_key_is_documented(page, names):
    assert not set(names) - set(spans(page))


def test_the_stored_formats_have_the_versions_that_are_listed():
    rows = re.findall(
        r"^\|[^|]+\| (\d+) \|[^|]+\| `(\S+)\.py` \|", prose("docs/contributing.md"), re.MULTILINE
    )
    listed = {f"leadout.{path.replace('/', '.')}": int(version) for version, path in rows}
    declared = {}
    for path in REPOSITORY.glob("leadout/**/*.py"):
        match = re.search(r"^(?:FORMAT_|_)?VERSION = (\d+)", path.read_text(), re.MULTILINE)
        if match:
            declared[".".join(path.relative_to(REPOSITORY).with_suffix("").parts)] = int(match[1])
    assert listed == declared


def links(page):
    return [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]


def anchors(page):
    """Return the anchors of a page's headings, as GitHub spells them."""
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
    assert not set(PAGES[1:]) - set(links("README.md"))


@cache
def source_paths():
    """List the repository's paths. Each starts with a slash, and a folder's also ends with one."""
    inside = (path for folder in SOURCE_FOLDERS for path in (REPOSITORY / folder).rglob("*"))
    paths = []
    for path in [*REPOSITORY.iterdir(), *inside]:
        ending = "/" if path.is_dir() else ""
        paths.append(f"/{path.relative_to(REPOSITORY).as_posix()}{ending}")
    return paths


def files_named(page):
    """Return the repository's files that a page names, perhaps without their first folders."""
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
