-- The taper command: runs a file or a line of Lua, or hands over to the module of a subcommand.
local first = arg[1]
if first == "-e" then
  assert(loadstring(arg[2], "=(command line)"))()
elseif first and first:find("^%a+$") and package.searchpath("taper.cli." .. first, package.path) then
  os.exit(require("taper.cli." .. first)({ unpack(arg, 2) }) or 0, true)
else
  local chunk = assert(loadfile(first))
  _G.arg = { [0] = first, unpack(arg, 2) }
  chunk(unpack(arg))
end
