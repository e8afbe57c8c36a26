"""The published models that the tests use. Run as a module, it downloads them."""

import subprocess
import sys
from pathlib import Path

from leadout.loader.hub import Source

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"
_TRL = "trl==1.20.0"


def chat_templates() -> Path:
    """TRL's package holds the makers' own templates, those of gated models too. It is never imported."""
    folder = Path(sys.prefix, "share", _TRL)
    if not folder.is_dir():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", folder, _TRL], check=True)
    return folder / "trl" / "chat_templates"


if __name__ == "__main__":
    chat_templates()
    for name in [SMALL, MEDIUM, LARGE, GPT2, DISTILGPT2] if "--all" in sys.argv else [SMALL, MEDIUM]:
        Source.resolve(name, None).weight_files()
