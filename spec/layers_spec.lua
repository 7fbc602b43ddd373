-- Each tree lists its layers from the lowest up. A file may use its own layer and those before it.
local fs = require "taper.io.fs"

-- A layer is a folder under `root`, the longest that matches, and "." is the files in `root` itself.
-- `uses` gives the paths, under `root`, of the files that a text depends on.
local TREES = {
  {
    root = "lua/taper",
    layers = [[internal tensor compile cuda io tokenizer gemm precision amp probe nn optim dist data models
      quantization train lab testing . repl cli]],
    uses = function(text)
      local paths = {}
      for name in text:gmatch("require%s*%(?%s*[\"']taper(%.?[%w_.]*)[\"']") do
        local path = name:sub(2):gsub("%.", "/")
        if name ~= ".declarations" then -- the build writes it, from the core's headers
          paths[#paths + 1] = path == "" and "init.lua"
            or path .. (fs.kind("lua/taper/" .. path .. ".lua") and ".lua" or "/init.lua")
        end
      end
      return paths
    end,
  },
  {
    root = "core",
    layers = [[taper . base runtime ir compiler backends/cpu backends/cuda/driver backends/cuda/codegen
      backends/cuda/libraries backends/cuda/gemm backends/cuda/attention backends/cuda/decode
      backends/cuda autograd ops ops/linalg
      ops/attention ops/precision ops/dist io text probe]],
    uses = function(text)
      local paths = {}
      for path in text:gmatch('\n#include "([^"]+)"') do
        paths[#paths + 1] = fs.kind("core/" .. path) and path or nil -- the rest are files of kernels/
      end
      return paths
    end,
  },
}

local function layer_of(ranks, path)
  local folder = path:match("^(.*)/") or "."
  while folder and not ranks[folder] do
    folder = folder:match("^(.*)/")
  end
  return folder
end

local function violations(tree, path, text)
  local ranks, found = {}, {}
  for rank, layer in tree.layers:gmatch("()(%S+)") do
    ranks[layer] = rank
  end
  local own = layer_of(ranks, path)
  if not own then return { path .. " is in no layer" } end
  for _, used in ipairs(tree.uses(text)) do
    local other = layer_of(ranks, used)
    if not other or ranks[other] > ranks[own] then found[#found + 1] = ("%s uses %s"):format(path, used) end
  end
  return found
end

describe("the layers", function()
  for _, tree in ipairs(TREES) do
    it("of " .. tree.root .. " use nothing above them", function()
      local found = {}
      for _, file in ipairs(fs.files(tree.root)) do
        for _, violation in ipairs(violations(tree, file:sub(#tree.root + 2), fs.read(file))) do
          found[#found + 1] = violation
        end
      end
      assert.same({}, found)
    end)
  end

  it("are broken by a lazy require, by the top module and by a folder with no place", function()
    local text = 'require "taper.tensor" require "taper" local function f() return require("taper.optim.group") end'
    assert.same({ "nn/a.lua uses init.lua", "nn/a.lua uses optim/group.lua" }, violations(TREES[1], "nn/a.lua", text))
    assert.same({ "new/a.lua is in no layer" }, violations(TREES[1], "new/a.lua", ""))
  end)
end)
