"""Runs requests through an engine to their ends."""


def run_all(engine, requests):
    """Each request's outputs, by its id."""
    outputs = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    while engine.scheduler.depth:
        for request_id, output in engine.step().items():
            outputs[request_id].append(output)
    return outputs


def transcript(outputs):
    """All of a reply that must not depend on how it was cut into steps: its tokens, and any logprobs."""
    tokens = []
    for output in outputs:
        tokens += zip(output.tokens, output.logprobs or output.tokens, strict=True)
    return tokens, [logprobs for output in outputs for logprobs in output.prompt_logprobs]
