"""The two HTML pages. Each is one self-contained document, so neither needs the internet."""

import base64
import hashlib
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from fastapi import FastAPI
from fastapi.responses import HTMLResponse, Response
from jinja2 import Environment, StrictUndefined
from markupsafe import Markup


@dataclass(frozen=True)
class _Field:
    name: str
    type: str
    required: bool


def add_page_routes(app: FastAPI) -> None:
    """Add the chat page at `/`, and the reference at `/docs`."""
    style = _read("style.css")
    script = _read("playground.js")
    # The browser then runs no script but this one, whatever a reply holds, and talks to no other server.
    policy = (
        f"default-src 'none'; style-src {_hash_source(style)}; script-src {_hash_source(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    )
    headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"}
    playground = _render("playground.html", style=Markup(style), script=Markup(script))

    @app.get("/", response_class=HTMLResponse)
    @app.head("/", include_in_schema=False)
    async def chat_page() -> Response:
        """A page to chat with the model, and to watch it speculate."""
        return HTMLResponse(playground, headers=headers)

    @app.get("/docs", response_class=HTMLResponse)
    async def reference_page() -> Response:
        """A page that lists the routes and their fields."""
        openapi = app.openapi()
        schemas = openapi["components"]["schemas"]
        page = _render(
            "reference.html",
            style=Markup(style),
            paths=openapi["paths"],
            schemas=schemas,
            fields_of=_fields_of,
        )
        return HTMLResponse(page, headers=headers)


def _read(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


def _render(name: str, **variables: Any) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    return environment.from_string(_read(name)).render(**variables)


def _hash_source(inline_text: str) -> str:
    """The source expression by which a Content-Security-Policy allows one inline script or style."""
    digest = base64.b64encode(hashlib.sha256(inline_text.encode()).digest()).decode()
    return f"'sha256-{digest}'"


def _fields_of(schema: dict[str, Any]) -> list[_Field]:
    required = schema.get("required", ())
    return [_Field(name, _type_name(field), name in required) for name, field in schema["properties"].items()]


def _type_name(schema: dict[str, Any]) -> str:
    """A JSON schema's type in words, such as `string or list of string`."""
    if "$ref" in schema:
        return schema["$ref"].rpartition("/")[2]
    if "anyOf" in schema:
        return " or ".join(_type_name(option) for option in schema["anyOf"] if option.get("type") != "null")
    if "enum" in schema:
        return " or ".join(f'"{value}"' for value in schema["enum"])
    if "const" in schema:
        return f'"{schema["const"]}"'
    if schema.get("type") == "array":
        return f"list of {_type_name(schema['items'])}"
    return schema.get("type", "any")
