-- For wrk: streamed chats of one output token.
-- Arguments: model, prompt bytes, tenants, and the kind of prompt.
--   new    One of 16 shared openings, then as much text again that is new.
--   same   One cacheable request, over and over.
--   agent  One of 16 coding sessions with its tools, tool calls and results, and then a new result of 4 KB.

local openings, keys, ending, sent, same = {}, {}, nil, 0, false
local run = os.time() .. "-" .. tostring({})

local function words(bytes)
  local all = {}
  for i = 1, bytes / 4 do
    all[i] = string.char(32, math.random(97, 122), math.random(97, 122), math.random(97, 122))
  end
  return table.concat(all)
end

-- Source code, escaped as JSON.
local function code(bytes)
  local lines = {}
  for i = 1, bytes / 48 do
    lines[i] = "   " .. words(12) .. (i % 4 == 0 and ' = \\"' .. words(20) .. '\\";' or "(" .. words(28) .. ")") .. "\\n"
  end
  return table.concat(lines)
end

local function session(bytes)
  local tools, turns, length = {}, {}, 0
  for i = 1, 20 do
    tools[i] = '{"type":"function","function":{"name":"tool' .. i .. '","description":"' .. words(1000)
      .. '","parameters":{"type":"object","properties":{"path":{"type":"string"}},"required":["path"]}}}'
  end
  local start = '"tools":[' .. table.concat(tools, ",") .. '],"messages":[{"role":"system","content":"' .. words(8000) .. '"},'
  while #start + length < bytes do
    local id = '"call_' .. #turns .. '"'
    turns[#turns + 1] = '{"role":"assistant","content":"' .. words(200) .. '","tool_calls":[{"id":' .. id
      .. ',"type":"function","function":{"name":"tool1","arguments":"{\\"path\\":\\"' .. words(40) .. '\\"}"}}]},'
      .. '{"role":"tool","tool_call_id":' .. id .. ',"content":"' .. code(math.random(200, 6000)) .. '"},'
    length = length + #turns[#turns]
  end
  return start .. table.concat(turns) .. '{"role":"user","content":"'
end

function init(args)
  local bytes, agent = tonumber(args[2]), args[4] == "agent"
  same = args[4] == "same"
  local fields = '{"model":"' .. args[1] .. '","stream":true,"max_tokens":1,' .. (same and '"temperature":0,' or "")
  for i = 1, same and 1 or 16 do
    openings[i] = fields .. (agent and session(bytes - 4096) or '"messages":[{"role":"user","content":"' .. words(bytes / 2))
  end
  ending = (agent and code(4096) or words(bytes / 2 - 32)) .. '"}]}'
  for i = 1, tonumber(args[3]) do
    keys[i] = "authorization: Bearer sk-load-test-" .. i .. "\r\n"
  end
  keys[1] = keys[1] or ""
end

function request()
  sent = sent + 1
  local opening, mark = openings[sent % #openings + 1], same and "" or sent .. run
  return "POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\n"
    .. keys[sent % #keys + 1] .. "content-length: " .. #opening + #mark + #ending .. "\r\n\r\n"
    .. opening .. mark .. ending
end

function done(summary, latency)
  local e = summary.errors
  print(string.format('{"requests":%d,"failed":%d,"seconds":%f,"p50":%d,"p99":%d}',
    summary.requests, e.connect + e.read + e.write + e.status + e.timeout, summary.duration / 1e6,
    latency:percentile(50), latency:percentile(99)))
end
