// OpenAI's Node SDK through the gateway. ../test_node.py starts the servers and runs this file.

import assert from "node:assert/strict";
import test from "node:test";
import OpenAI from "openai";

const { GATEWAY_URL, DOOMED_GATEWAY_URL, DOOMED_REPLICA_PID } = process.env;

const hello = { model: "sim", messages: [{ role: "user", content: "Hello" }], max_tokens: 6 };
const endless = { ...hello, max_tokens: 100_000, stream: true };

function connect(options = {}) {
  return new OpenAI({ baseURL: `${GATEWAY_URL}/v1`, apiKey: "app-key", maxRetries: 0, ...options });
}

async function read(stream) {
  let text = "";
  for await (const chunk of stream) text += chunk.choices[0].delta.content ?? "";
  return text;
}

test("a stream adds up to the whole answer", async () => {
  const { completions } = connect().chat;
  const whole = await completions.create(hello);
  const { data, response } = await completions.create({ ...hello, stream: true }).withResponse();
  assert.equal(await read(data), whole.choices[0].message.content);
  assert.match(response.headers.get("server-timing"), /\bttft;dur=\d/);
  assert.ok(whole._request_id);
});

test("a streamed tool call is run and answered", async () => {
  const cities = [];
  const weather = {
    name: "weather",
    parameters: { type: "object", properties: { city: { type: "string" } } },
    parse: JSON.parse,
    function: ({ city }) => cities.push(city),
  };
  const tools = [{ type: "function", function: weather }];
  const runner = connect().chat.completions.runTools({ model: "sim", messages: hello.messages, tools, stream: true });
  assert.ok(await runner.finalContent());
  assert.equal(cities.length, 1);
  assert.ok(cities[0]);
});

test("a streamed response can be continued", async () => {
  const { responses } = connect();
  const first = await responses.stream({ model: "sim", input: "Hello" }).finalResponse();
  const next = await responses.create({ model: "sim", input: "More", previous_response_id: first.id });
  assert.ok(next.output_text);
  assert.ok(next.usage.input_tokens > first.usage.total_tokens);
});

test("embeddings are decoded", async () => {
  const { data } = await connect().embeddings.create({ model: "sim", input: "Hello" });
  assert.ok(Math.abs(Math.hypot(...data[0].embedding) - 1) < 1e-3);
});

test("refusals raise the matching error", async () => {
  await assert.rejects(connect({ apiKey: "wrong-key" }).chat.completions.create(hello), {
    constructor: OpenAI.AuthenticationError,
    code: "invalid_api_key",
  });
  await assert.rejects(connect().chat.completions.create({ ...hello, model: "absent", stream: true }), {
    constructor: OpenAI.NotFoundError,
    code: "model_not_found",
  });
});

test("a rate limit is retried until it lifts", async () => {
  const holder = await connect({ apiKey: "narrow-key" }).chat.completions.create(endless);
  const statuses = [];
  async function letGo(...request) {
    const response = await fetch(...request);
    statuses.push(response.status);
    holder.controller.abort();
    return response;
  }
  await connect({ apiKey: "narrow-key", maxRetries: 20, fetch: letGo }).chat.completions.create(hello);
  assert.deepEqual([statuses[0], statuses.at(-1)], [429, 200]);
});

test("a stream that breaks raises", async () => {
  const stream = await connect({ baseURL: `${DOOMED_GATEWAY_URL}/v1` }).chat.completions.create(endless);
  process.kill(Number(DOOMED_REPLICA_PID), "SIGKILL");
  await assert.rejects(read(stream), { constructor: OpenAI.APIError, code: "replica_failed" });
});
