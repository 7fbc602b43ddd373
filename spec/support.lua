-- Scratch files and child processes for specs.
local fs = require "taper.io.fs"

local support = {}

---A word as the shell must see it.
function support.quote(word) return "'" .. tostring(word):gsub("'", [['\'']]) .. "'" end

---A list of words as a line for the shell.
function support.join(words)
  local quoted = {}
  for i, word in ipairs(words) do
    quoted[i] = support.quote(word)
  end
  return table.concat(quoted, " ")
end

---Runs a list of words, or a line for the shell. Gives stdout and stderr together, and the exit status.
function support.run(command)
  if type(command) == "table" then command = support.join(command) end
  local pipe = assert(io.popen(("{ %s\n} 2>&1 </dev/null; printf '\\n%%d' $?"):format(command)))
  local output, status = pipe:read("*a"):match("^(.*)\n(%d+)$")
  pipe:close()
  return output, tonumber(status)
end

---Runs a command as `run` does, fails if it does, and gives its output.
function support.succeed(command)
  local output, status = support.run(command)
  assert(status == 0, ("exit status %s: %s"):format(status, output))
  return output
end

---The command that belongs to the library under test.
support.command = assert(package.searchpath("libtaper", package.cpath)):gsub("lib/libtaper%.so$", "bin/taper")

---Runs `taper` with these arguments.
function support.taper(...) return support.run({ support.command, ... }) end

local scratch, folders = nil, 0

---A new folder, removed when the run ends, with `files` (a map from relative paths to bytes) in it.
function support.folder(files)
  scratch, folders = scratch or support.run("mktemp -d"):match("[^\n]+"), folders + 1
  local folder = scratch .. "/" .. folders
  fs.mkdir(folder)
  for name, bytes in pairs(files or {}) do
    fs.mkdir((folder .. "/" .. name):match("^(.*)/"))
    local file = fs.open(folder .. "/" .. name, "wb")
    assert(file:write(bytes))
    file:close()
  end
  return folder
end

---The path of a new file with that name and those bytes.
function support.file(name, bytes) return support.folder({ [name] = bytes }) .. "/" .. name end

---For spec/cross: runs Python source with these arguments, fails if it does, and gives what it printed to stdout.
function support.python(source, ...)
  local python = assert(os.getenv("PYTHON"), "PYTHON is not set; use make cross-check")
  local script = support.file("check.py", source)
  support.succeed({ "sh", "-c", 'exec "$@" >"$0"', script .. ".out", python, script, ... })
  return fs.read(script .. ".out")
end

function support.clean_up()
  if scratch then fs.remove(scratch) end
  scratch = nil
end

return support
