"use strict";
// Text from the model, the user or the server is only ever set as textContent, so that it stays text.

const STATUS_INTERVAL_MS = 2000;
const CHANGES_SHOWN = 3;
// Every URL is relative to this page, which may be served under a route prefix.
const BASE_URL = location.origin + location.pathname.replace(/\/?$/, "/");

const byId = (id) => document.getElementById(id);
let apiKey = ""; // kept in memory only
let conversation = [];
let running = null; // the AbortController of the turn in progress

function addElement(parent, tag, className, text = "") {
  const element = document.createElement(tag);
  element.className = className;
  element.textContent = text;
  parent.append(element);
  return element;
}

function askForKey() {
  byId("key-error").textContent = apiKey ? "The server refused that key." : "";
  byId("docs-link").hidden = true; // a link cannot carry the key
  if (byId("key-form").hidden) {
    byId("key-form").hidden = false;
    byId("key").focus();
  }
}

/** Call a route, and throw an Error with the server's message unless it succeeds. */
async function callApi(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (apiKey) {
    headers.Authorization = `Bearer ${apiKey}`;
  }
  const response = await fetch(BASE_URL + path, { ...options, headers });
  if (response.ok) {
    return response;
  }
  if (response.status === 401) {
    askForKey();
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
}

/** Yield the JSON chunks of a stream of server-sent events. */
async function* readChunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) {
      throw new Error("The connection closed before the reply ended.");
    }
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") {
        return;
      }
      if (line.startsWith("data: ")) {
        yield JSON.parse(line.slice("data: ".length));
      }
    }
  }
}

/** One reply on the page, coloured by source, with its speed. */
class ReplyView {
  constructor(parent, title) {
    const panel = addElement(parent, "article", "panel reply");
    addElement(panel, "h2", "", title);
    this.reasoningElement = addElement(panel, "div", "text reasoning");
    this.answerElement = addElement(panel, "div", "text answer");
    this.speedElement = addElement(panel, "p", "speed", "Waiting for the first token.");
    this.errorElement = addElement(panel, "p", "error");
    this.counts = { drafter: 0, copy: 0, target: 0 };
    this.firstTokenAt = null;
    this.tokensPerSecond = null;
  }

  get answer() {
    return this.answerElement.textContent;
  }

  get wholeText() {
    return this.reasoningElement.textContent + this.answer;
  }

  /** Show one chunk's choice. The server gives a chunk tokens of only one source. */
  add(choice) {
    const sources = choice.token_sources ?? [];
    const source = sources[0] ?? "target";
    if (choice.delta.reasoning) {
      addElement(this.reasoningElement, "span", source, choice.delta.reasoning).title = source;
    }
    if (choice.delta.content) {
      addElement(this.answerElement, "span", source, choice.delta.content).title = source;
    }
    if (sources.length) {
      this.counts[source] += sources.length;
      this.showSpeed();
    }
  }

  showSpeed() {
    const { drafter, copy, target } = this.counts;
    const tokens = drafter + copy + target;
    this.firstTokenAt ??= performance.now();
    const seconds = (performance.now() - this.firstTokenAt) / 1000;
    let text = `${tokens} tokens: ${drafter} drafter, ${copy} copy, ${target} target`;
    if (tokens > 1 && seconds > 0) {
      this.tokensPerSecond = (tokens - 1) / seconds;
      text = `${this.tokensPerSecond.toFixed(1)} tokens/s. ${text}`;
    }
    this.speedElement.textContent = text;
  }

  /** Stream a request into this view. Returns whether the reply ran to its end. */
  async run(body, signal) {
    try {
      const response = await callApi("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
      for await (const chunk of readChunks(response)) {
        if (chunk.error) {
          throw new Error(chunk.error.message);
        }
        chunk.choices.forEach((choice) => this.add(choice));
      }
      byId("announcement").textContent = `${this.answer} ${this.speedElement.textContent}`;
      return true;
    } catch (error) {
      if (this.firstTokenAt === null) {
        this.speedElement.textContent = "";
      }
      this.errorElement.textContent = signal.aborted ? "Stopped." : error.message;
      byId("announcement").textContent = this.errorElement.textContent;
      return false;
    }
  }
}

function numberIn(id) {
  const text = byId(id).value;
  return text === "" ? null : Number(text);
}

function describeComparison(speculated, bypassed) {
  if (speculated.wholeText !== bypassed.wholeText) {
    return "The texts differ.";
  }
  if (!speculated.tokensPerSecond || !bypassed.tokensPerSecond) {
    return "The same text.";
  }
  const ratio = speculated.tokensPerSecond / bypassed.tokensPerSecond;
  return `The same text, at ${ratio.toFixed(2)} times the speed of bypass.`;
}

async function runTurn(question, signal) {
  const messages = [...conversation, { role: "user", content: question }];
  const body = {
    messages,
    seed: numberIn("seed") ?? Math.floor(Math.random() * 2 ** 31),
    temperature: numberIn("temperature"),
    max_tokens: numberIn("max-tokens"),
    stream: true,
    return_token_sources: true,
  };
  const turn = addElement(byId("transcript"), "div", "turn");
  addElement(turn, "p", "question", question);
  const replies = addElement(turn, "div", "replies");
  const speculated = new ReplyView(replies, `Seed ${body.seed}`);
  turn.scrollIntoView({ block: "nearest" });
  if (!(await speculated.run(body, signal))) {
    return;
  }
  conversation = [...messages, { role: "assistant", content: speculated.answer }];
  if (!byId("compare").checked) {
    return;
  }
  // After the first has ended, so that neither slows the other.
  const bypassed = new ReplyView(replies, `Seed ${body.seed}, with bypass`);
  if (await bypassed.run({ ...body, speculation: { block_size: 0 } }, signal)) {
    const verdict = describeComparison(speculated, bypassed);
    addElement(turn, "p", "verdict", verdict);
    byId("announcement").textContent = verdict;
  }
}

async function send(event) {
  event.preventDefault();
  if (running) {
    return;
  }
  const question = byId("message").value;
  byId("message").value = "";
  byId("message").focus();
  running = new AbortController();
  byId("send").disabled = true;
  byId("stop").disabled = false;
  try {
    await runTurn(question, running.signal);
  } finally {
    running = null;
    byId("send").disabled = false;
    byId("stop").disabled = true;
  }
}

/** The mean of a figure over the targets that have one, or null. */
function meanOver(targets, key) {
  const values = targets.map((target) => target[key]).filter((value) => typeof value === "number");
  return values.length ? values.reduce((sum, value) => sum + value) / values.length : null;
}

function describeReplicas(answering, states) {
  if (!answering.length && !states) {
    return "none"; // there is no such deployment
  }
  const text = `${answering.length} running`;
  return states?.starting ? `${text}, ${states.starting} starting` : text;
}

/** Draw tokens a step over time, from 1 at the bottom to the highest figure at the top. */
function drawHistory(history) {
  const figures = history.map((point) => point.tokens_per_step);
  const highest = Math.max(...figures, 2);
  const points = figures.map((figure, index) => {
    const x = (100 * index) / Math.max(figures.length - 1, 1);
    const y = 29 - (28 * (figure - 1)) / (highest - 1);
    return `${x},${y}`;
  });
  byId("history-line").setAttribute("points", points.join(" "));
  byId("history").setAttribute("aria-label", `Tokens a step in each minute with traffic: ${figures.join(", ")}`);
}

function showLearning(learning) {
  byId("learning").hidden = !learning;
  if (!learning) {
    return;
  }
  byId("version").textContent = learning.version ?? "loading";
  byId("learning-state").textContent = learning.state;
  byId("tokens-per-step").textContent = learning.history.at(-1)?.tokens_per_step.toFixed(1) ?? "none yet";
  byId("learning-faults").textContent = learning.faults.join(" ");
  drawHistory(learning.history);
  byId("changes").replaceChildren();
  for (const change of learning.changes.slice(-CHANGES_SHOWN).reverse()) {
    const when = new Date(1000 * change.time).toLocaleTimeString();
    addElement(byId("changes"), "li", "", `${when}: version ${change.version} ${change.kind}: ${change.reason}.`);
  }
}

function showStatus(status) {
  const blockSize = meanOver(status.targets, "block_size");
  const acceptance = meanOver(status.targets, "acceptance");
  const depth = status.targets.reduce((sum, target) => sum + target.running + target.waiting, status.waiting);
  byId("model").textContent = status.model;
  byId("policy").textContent = status.policy;
  byId("method").textContent = status.speculation?.method ?? "no drafter";
  byId("targets").textContent = describeReplicas(status.targets, status.replicas.Target);
  byId("drafters").textContent = describeReplicas(status.drafters, status.replicas.Drafter);
  byId("queue-depth").textContent = depth;
  byId("block-size").textContent = blockSize === null ? "none yet" : blockSize.toFixed(1);
  byId("acceptance").textContent = acceptance === null ? "none yet" : `${Math.round(acceptance * 100)}%`;
  showLearning(status.learning);
}

async function refreshStatus() {
  try {
    const response = await callApi("status");
    showStatus(await response.json());
    byId("status-error").textContent = "";
    if (!byId("key-form").hidden) {
      byId("key-form").hidden = true;
      byId("message").focus();
    }
  } catch (error) {
    byId("status-error").textContent = byId("key-form").hidden ? error.message : "Waiting for the key.";
  }
}

async function pollStatus() {
  if (!document.hidden && byId("key-form").hidden) {
    await refreshStatus();
  }
  setTimeout(pollStatus, STATUS_INTERVAL_MS);
}

byId("chat-form").addEventListener("submit", send);
byId("message").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    byId("chat-form").requestSubmit();
  }
});
byId("stop").addEventListener("click", () => {
  running?.abort();
  byId("message").focus();
});
byId("clear").addEventListener("click", () => {
  running?.abort();
  conversation = [];
  byId("transcript").replaceChildren();
  byId("message").focus();
});
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey = byId("key").value.trim();
  refreshStatus();
});
byId("docs-link").href = `${BASE_URL}docs`;
pollStatus();
