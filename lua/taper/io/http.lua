-- HTTP requests, through the core's libcurl.
local ffi = require "ffi"
local core = require "taper.internal.core"

local C = core.C

local http = {}

---Whether libcurl is there.
---@return boolean
function http.available() return C.tp_http_ready() == C.TP_OK end

---@class taper.Request
---@field url string
---@field token? string sent to the URL's own host alone
---@field seconds integer how long the server may stay silent
---@field output? file* where the body goes, following redirects. Without it the request is one HEAD
---@field offset? integer the first byte wanted
---@field size? integer the most bytes to accept
---@field progress? fun(bytes: integer)
---@field wanted? string[] the response headers to give back

---@class taper.Response
---@field status integer 0 if no server answered
---@field failure? string why the transfer did not finish
---@field location? string where a redirect leads
---@field headers table<string, string>

local function optional(text) return text ~= nil and ffi.string(text) or nil end

local function finish(transfer, request)
  local state, headers = ffi.new("tp_http_state"), {}
  while not state.done do
    core.attempt(C.tp_http_poll, transfer, state)
    if request.progress then request.progress(tonumber(state.received)) end
  end
  for _, name in ipairs(request.wanted or {}) do
    headers[name] = optional(C.tp_http_header(transfer, name))
  end
  local failure, location = optional(state.failure), optional(state.location)
  return { status = state.status, failure = failure, location = location, headers = headers }
end
jit.off(finish) -- so that Ctrl-C stops it

---Sends a request and waits for all of the response.
---@param request taper.Request
---@return taper.Response
function http.send(request)
  local transfer = core.pointer(C.tp_http_start, ffi.new("tp_http_request", request))
  return core.finally(function() C.tp_http_free(transfer) end, finish, transfer, request)
end

return http
