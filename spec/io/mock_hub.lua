-- usage: taper spec/io/mock_hub.lua FOLDER
-- A stand-in for the hub on the loopback interface, which serves the files of FOLDER for any model. It prints its port,
-- logs requests to FOLDER/log, and ends at the request /quit or after a minute. The owner in a model's name picks a
-- behaviour: absent, gated, moved, crooked, cut (the first download stops halfway), stubborn (also ignores ranges),
-- broken (every download stops), busy (429 and 503 before each answer), down (always 503), mirror (404 without a cause)
-- or sizeless (a redirect without the size).
local ffi = require "ffi"
local fs = require "taper.io.fs"

ffi.cdef [[
typedef struct { uint16_t family; uint8_t port[2], host[4], unused[8]; } mock_address;
int socket(int family, int type, int protocol);
int bind(int socket, const mock_address *address, unsigned size);
int getsockname(int socket, mock_address *address, unsigned *size);
int listen(int socket, int backlog);
int accept(int socket, void *address, void *size);
long recv(int socket, void *bytes, size_t count, int flags);
long send(int socket, const void *bytes, size_t count, int flags);
int close(int descriptor);
unsigned alarm(unsigned seconds);
]]
local C, INET, STREAM, NO_SIGNAL = ffi.C, 2, 1, 0x4000

local folder, commit, cut, asked = arg[1], ("c"):rep(40), {}, 0

local server, address = C.socket(INET, STREAM, 0), ffi.new("mock_address", INET, { 0, 0 }, { 127, 0, 0, 1 })
assert(C.bind(server, address, 16) == 0 and C.listen(server, 8) == 0)
assert(C.getsockname(server, address, ffi.new("unsigned[1]", 16)) == 0)
print(address.port[0] * 256 + address.port[1])
io.flush()
C.alarm(60)

local function answer(method, path, request)
  local owner, name = path:match("^/(%w+)/.*/([^/]+)$")
  local body = fs.kind(folder .. "/" .. name) and fs.read(folder .. "/" .. name)
  local known = "X-Repo-Commit: " .. commit
  if owner == "absent" then return 404, { "X-Error-Code: RepoNotFound" } end
  if owner == "gated" and not request:find("Authorization: Bearer mock\r") then return 401, {} end
  if owner == "moved" then return 307, { "Location: " .. path:gsub("moved", "plain") } end
  local busy = owner == "busy" and not path:find("/storage/")
  asked = asked + (busy and 1 or 0)
  if owner == "down" or busy and asked % 3 > 0 then return asked % 3 == 1 and 429 or 503, { "Retry-After: 0" } end
  if owner == "mirror" and not body then return 404, { known } end
  if owner == "sizeless" then return 302, { known, 'ETag: "e"', "Location: http://127.0.0.1:1/storage" } end
  if not body then return 404, { known, "X-Error-Code: EntryNotFound" } end
  local etag = owner == "crooked" and "../../escape" or name:gsub("%W", "")
  if name:find("safetensors$") and not path:find("/storage/") then
    local place = ("Location: /%s/storage/%s"):format(owner, name)
    return 302, { known, place, ('X-Linked-ETag: "%s"'):format(etag), "X-Linked-Size: " .. #body }
  end
  local from = owner ~= "stubborn" and owner ~= "broken" and tonumber(request:match("Range: bytes=(%d+)"))
  if from then return 206, { ("Content-Range: bytes %d-%d/%d"):format(from, #body - 1, #body) }, body:sub(from + 1) end
  local stops = (owner == "cut" or owner == "stubborn") and method == "GET" and not cut[path] or owner == "broken"
  cut[path] = cut[path] or stops
  return 200, { known, ('ETag: W/"%s"'):format(etag) }, body, stops and math.floor(#body / 2)
end

while true do
  local client, buffer = C.accept(server, nil, nil), ffi.new("char[4096]")
  local request = ffi.string(buffer, C.recv(client, buffer, 4096, 0))
  local method, path = request:match("^(%u+) (%S+)")
  if path == "/quit" then return end
  local log = fs.open(folder .. "/log", "a")
  log:write(method, " ", path, " ", request:match("Range: (%S+)") or "", "\n")
  log:close()
  local status, headers, body, sent = answer(method, path, request)
  headers[#headers + 1] = "Connection: close\r\nContent-Length: " .. #(body or "")
  local response = ("HTTP/1.1 %d Mock\r\n%s\r\n\r\n"):format(status, table.concat(headers, "\r\n"))
    .. (method == "GET" and body or ""):sub(1, sent or -1)
  C.send(client, response, #response, NO_SIGNAL)
  C.close(client)
end
