-- For wrk: streamed chats of one output token.
-- Arguments: model, prompt bytes, tenants, and "same" to repeat one cacheable request.
-- Otherwise each prompt is one of 16 shared openings, then as much text again that is new.

local openings, keys, ending, sent, same = {}, {}, nil, 0, false
local run = os.time() .. "-" .. tostring({})

local function words(bytes)
  local all = {}
  for i = 1, bytes / 4 do
    all[i] = string.char(32, math.random(97, 122), math.random(97, 122), math.random(97, 122))
  end
  return table.concat(all)
end

function init(args)
  local half = tonumber(args[2]) / 2
  same = args[4] == "same"
  local fields = '{"model":"' .. args[1] .. '","stream":true,"max_tokens":1,' .. (same and '"temperature":0,' or "")
  for i = 1, same and 1 or 16 do
    openings[i] = fields .. '"messages":[{"role":"user","content":"' .. words(half)
  end
  ending = words(half - 32) .. '"}]}'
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
