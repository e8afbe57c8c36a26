"""Runs a tool loop with the OpenAI Agents SDK, whole and then streamed, and prints the answers."""

import asyncio
import json

from agents import Agent, Runner, function_tool


@function_tool
def weather(city: str) -> str:
    """Look outside."""
    return f"sun in {city}"


async def main():
    agent = Agent(name="forecaster", instructions="Be brief.", model="tiny", tools=[weather])
    whole = await Runner.run(agent, "How is the weather?")
    streamed = Runner.run_streamed(agent, "How is the weather?")
    async for _ in streamed.stream_events():
        pass
    print(json.dumps([whole.final_output, streamed.final_output]))


asyncio.run(main())
