"""The same conversation in each of the three chat protocols, and how to read each one's reply."""

from tests.tiny import byte_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]


def seeded_without(character):
    """Options under which the tiny model never writes a character, such as one that `<think>` needs."""
    (token,) = byte_tokenizer().encode(character)
    return {"seed": 1, "logit_bias": {str(token): -100}}


class ChatCompletions:
    path = "/v1/chat/completions"
    keep_alive = ": keep-alive\n\n"

    def body(self, max_tokens, **fields):
        return {"messages": HELLO, "max_tokens": max_tokens, **fields}

    def text(self, response):
        return response["choices"][0]["message"]["content"]

    def streamed_text(self, events):
        return "".join(event["choices"][0]["delta"].get("content") or "" for event in events)

    def ask_with_client(self, server):
        with server.client.chat.completions.stream(model="tiny", messages=HELLO) as stream:
            return stream.get_final_completion().choices[0].message.content


class Responses:
    path = "/v1/responses"
    keep_alive = "event: response.in_progress\n"

    def body(self, max_tokens, **fields):
        return {"input": HELLO, "max_output_tokens": max_tokens, **fields}

    def text(self, response):
        return response["output"][-1]["content"][0]["text"]

    def streamed_text(self, events):
        return "".join(event["delta"] for event in events if event["type"] == "response.output_text.delta")

    def ask_with_client(self, server):
        with server.client.responses.stream(model="tiny", input=HELLO) as stream:
            return stream.get_final_response().output_text


class Messages:
    path = "/v1/messages"
    keep_alive = "event: ping\n"

    def body(self, max_tokens, **fields):
        return {"messages": HELLO, "max_tokens": max_tokens, **fields}

    def text(self, response):
        return response["content"][-1]["text"]

    def streamed_text(self, events):
        return "".join(
            event["delta"].get("text", "") for event in events if event["type"] == "content_block_delta"
        )

    def ask_with_client(self, server):
        with server.anthropic.messages.stream(model="tiny", messages=HELLO, max_tokens=100) as stream:
            return stream.get_final_text()


PROTOCOLS = [ChatCompletions(), Responses(), Messages()]
