local fs = require "taper.io.fs"
local support = require "spec.support"

describe("make install #install", function()
  local prefix

  local function succeed(format, ...)
    return support.succeed(("unset LUA_PATH LUA_CPATH MAKEFLAGS; " .. format):format(...))
  end

  -- The tree is moved after it is installed, and nothing in it may lead back to the checkout.
  lazy_setup(function()
    local staging = support.folder()
    succeed("make --silent install PREFIX=%s/first", staging)
    prefix = staging .. "/moved here"
    fs.rename(staging .. "/first", prefix)
  end)

  it("gives a command that trains, on its own files alone", function()
    local text = support.file("text", ("abc"):rep(100))
    local train = "train --data %s --steps 2 --layers 1 --width 8 --length 8 --device cpu"
    assert.matches("step 2/2  loss", succeed("cd / && '%s/bin/taper' " .. train, prefix, text))
    local maps = succeed([[cd / && '%s/bin/taper' -e 'print(tp.ones({64, 64}):matmul(tp.ones({64, 64})):sum())
      print(package.path, io.open("/proc/self/maps"):read("*a"))']], prefix)
    assert.matches("moved here/lib/lua/5.1/libtaper.so", maps, 1, true)
    assert.not_matches(succeed("pwd -P"):sub(1, -2) .. "/", maps, 1, true)
  end)

  it("gives a header, a library and a pkg-config file that build the C example", function()
    local link, program = support.folder() .. "/prefix", support.folder() .. "/regression"
    succeed("ln -s '%s' %s", prefix, link)
    local flags = ("-I%s/include -L%s/lib -Wl,-rpath,%s/lib -ltaper"):format(link, link, link)
    if select(2, support.run("command -v pkg-config")) == 0 then
      local query = ("PKG_CONFIG_PATH=%s/lib/pkgconfig pkg-config taper"):format(link)
      assert.equal(require "taper.internal.version" .. "\n", succeed("%s --modversion", query))
      flags = ("$(%s --cflags --libs)"):format(query)
    end
    succeed("cc -std=c11 -Wall -Wextra -Werror examples/regression.c %s -o %s", flags, program)
    assert.equal("y = 3.000 x -1.000\n", succeed("%s", program))
  end)

  it("is undone by make uninstall", function()
    succeed("make --silent uninstall PREFIX='%s'", prefix)
    assert.same({}, fs.files(prefix))
  end)
end)
