-- HTTP requests through libcurl, which is opened at the first one. Transfers are polled, since C must not call Lua.
local ffi = require "ffi"
local core = require "taper.internal.core"

ffi.cdef [[
typedef struct { int kind; void *request; int result; } tp_curl_message;
typedef struct { const char *name, *value; } tp_curl_header;
void *curl_easy_init(void);
int curl_easy_setopt(void *request, int option, ...);
int curl_easy_getinfo(void *request, int fact, ...);
int curl_easy_header(void *request, const char *name, size_t index, unsigned origin, int hop, tp_curl_header **header);
const char *curl_easy_strerror(int result);
void curl_easy_cleanup(void *request);
void *curl_slist_append(void *list, const char *line);
void curl_slist_free_all(void *list);
void *curl_multi_init(void);
int curl_multi_add_handle(void *driver, void *request);
int curl_multi_perform(void *driver, int *running);
int curl_multi_poll(void *driver, void *descriptors, unsigned count, int milliseconds, int *ready);
tp_curl_message *curl_multi_info_read(void *driver, int *left);
int curl_multi_remove_handle(void *driver, void *request);
int curl_multi_cleanup(void *driver);
]]
local OPTION = {
  output = 10001,
  url = 10002,
  error_text = 10010,
  agent = 10018,
  headers = 10023,
  certificates = 10065,
  least_speed = 19,
  slow_seconds = 20,
  head = 44,
  fail_on_error = 45,
  follow = 52,
  most_hops = 68,
  connect_seconds = 78,
  no_signals = 99,
  protocols = 181,
  hop_protocols = 182,
  resume_from = 30116,
  most_bytes = 30117,
}
local FACT = { status = 0x200002, received = 0x600008, location = 0x10001F }
local HTTP_AND_HTTPS, ERROR_TEXT_BYTES, FROM_SERVER, LAST_HOP = 3, 256, 1, -1

local http = {}

local curl

---Whether libcurl, 7.84 or later, is there.
---@return boolean
function http.available()
  for _, name in ipairs({ "libcurl.so.4", "libcurl-gnutls.so.4" }) do
    pcall(function()
      local library = curl or ffi.load(name)
      curl = library.curl_easy_header and library
    end)
  end
  return curl ~= nil
end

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

local function fact(handle, name, ctype)
  local value = ffi.new(ctype .. "[1]")
  curl.curl_easy_getinfo(handle, ffi.cast("int", FACT[name]), value)
  return value[0]
end

local function configure(handle, request, extra)
  local settings = {
    url = request.url,
    agent = "taper",
    protocols = HTTP_AND_HTTPS,
    hop_protocols = HTTP_AND_HTTPS,
    no_signals = 1,
    connect_seconds = request.seconds,
    slow_seconds = request.seconds,
    least_speed = 1,
    fail_on_error = 1,
    certificates = os.getenv("SSL_CERT_FILE") or os.getenv("CURL_CA_BUNDLE"),
    head = request.output and 0 or 1,
    follow = request.output and 1 or 0,
    most_hops = 10,
    output = request.output and ffi.cast("void *", request.output),
    resume_from = request.offset,
    most_bytes = request.size,
    headers = extra.headers,
    error_text = extra.error_text,
  }
  for name, value in pairs(settings) do
    curl.curl_easy_setopt(handle, OPTION[name], type(value) == "number" and ffi.cast("long", value) or value)
  end
end

local function transfer(driver, handle, request, error_text)
  local count = ffi.new("int[1]", 1)
  while count[0] > 0 do
    curl.curl_multi_poll(driver, nil, 0, 100, nil)
    if curl.curl_multi_perform(driver, count) ~= 0 then core.raise("libcurl failed") end
    if request.progress then request.progress(tonumber(fact(handle, "received", "int64_t"))) end
  end
  local result, location = curl.curl_multi_info_read(driver, count).result, fact(handle, "location", "const char *")
  local response = { status = tonumber(fact(handle, "status", "long")), headers = {} }
  if result ~= 0 then
    response.failure = ffi.string(error_text[0] ~= 0 and error_text or curl.curl_easy_strerror(result))
  end
  if location ~= nil then response.location = ffi.string(location) end
  for _, name in ipairs(request.wanted or {}) do
    local header = ffi.new("tp_curl_header *[1]")
    if curl.curl_easy_header(handle, name, 0, FROM_SERVER, LAST_HOP, header) == 0 then
      response.headers[name] = ffi.string(header[0].value)
    end
  end
  return response
end
jit.off(transfer) -- so that Ctrl-C stops it

---@param request taper.Request
---@return taper.Response
function http.send(request)
  if not http.available() then core.raise("downloads need libcurl 7.84 or later; install the package libcurl4") end
  local driver, handle = curl.curl_multi_init(), curl.curl_easy_init()
  local extra = { error_text = ffi.new("char[?]", ERROR_TEXT_BYTES) }
  extra.headers = request.token
    and curl.curl_slist_append(nil, "Authorization: Bearer " .. request.token:gsub("%s", ""))
  configure(handle, request, extra)
  curl.curl_multi_add_handle(driver, handle)
  return core.finally(function()
    curl.curl_multi_remove_handle(driver, handle)
    curl.curl_easy_cleanup(handle)
    curl.curl_multi_cleanup(driver)
    curl.curl_slist_free_all(extra.headers)
  end, transfer, driver, handle, request, extra.error_text)
end

return http
