"""Runs a tool loop with pydantic-ai, whole and then streamed, for each provider, and prints the answers."""

import asyncio
import json

from pydantic_ai import Agent


def weather(city: str) -> str:
    """Look outside."""
    return f"sun in {city}"


async def main():
    answers = []
    for model in ("openai:tiny", "anthropic:tiny"):
        agent = Agent(model, instructions="Be brief.", tools=[weather])
        whole = await agent.run("How is the weather?")
        async with agent.run_stream("How is the weather?") as streamed:
            answers += [whole.output, await streamed.get_output()]
    print(json.dumps(answers))


asyncio.run(main())
