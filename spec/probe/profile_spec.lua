local json = require "taper.io.json"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

local function find(rows, name)
  for _, row in ipairs(rows) do
    if row.name == name then return row end
  end
end

describe("tp.profile", function()
  testing.each_device(function()
    for mode, wrap in pairs({ eager = function(fn) return fn end, compiled = tp.compile }) do
      local function training_step()
        local hidden = nn.Sequential(nn.Linear(64, 256, { bias = false }), nn.ReLU())
        local model = nn.Sequential(hidden, nn.Linear(256, 8, { bias = false }))
        return wrap(function(x)
          local loss = model(x):sum()
          loss:backward()
          tp.no_grad(function()
            for _, p in ipairs(model:parameters()) do
              p:sub_(1e-6 * p.grad)
              p.grad = nil
            end
          end)
          return loss
        end), tp.randn({ 128, 64 })
      end

      it("adds time up by kernel and by layer, backward too, " .. mode, function()
        local profile = tp.profile(training_step())
        assert.equal(2 * 2 * 128 * 64 * 256, find(profile.layers, "1.1").flops)
        assert.equal(3 * 2 * 128 * 256 * 8, find(profile.layers, "2").flops)
        for _, rows in ipairs({ profile.kernels, profile.layers }) do
          local seconds, launches = 0, 0
          for i, row in ipairs(rows) do
            assert.is_true(row.seconds > 0 and (i == 1 or row.seconds <= rows[i - 1].seconds))
            seconds, launches = seconds + row.seconds, launches + row.launches
          end
          assert.near(profile.seconds, seconds, 1e-9)
          assert.equal(#profile.calls[1], launches)
        end
        assert.matches("matmul +128x256x64 nt float32.*layer\n.*1%.%*", tostring(profile))
      end)

      it("writes a trace with ordered kernels and nested layers, " .. mode, function()
        local path = support.folder() .. "/trace.json"
        local step, x = training_step()
        local profile = tp.profile(step, x, { trace = path })
        local kernels, now, open, deepest = 0, 0, {}, 0
        for _, event in ipairs(json.load(path).traceEvents) do
          if event.ph == "X" then
            assert.is_true(event.ts >= now - 1e-6)
            assert.equal(open[#open] or "", event.args.layer)
            kernels, now = kernels + 1, event.ts + event.dur
          elseif event.ph == "B" then
            open[#open + 1], deepest = event.name, math.max(deepest, #open + 1)
          elseif event.ph == "E" then
            assert.equal(table.remove(open), event.name)
          end
        end
        assert.same({ #profile.calls[3], 2, {} }, { kernels, deepest, open })
      end)
    end

    it("sees the one launch of a fused region", function()
      local x = tp.ones({ 1e5 })
      local profile = tp.profile(tp.fuse, function() x:add_(x:tanh()) end)
      assert.same({ 1, { "tanh", "add" } }, { #profile.calls[1], { unpack(profile.calls[1][1].ops, 1, 2) } })
    end)

    it("calls the function as often as it says, and leaves it working", function()
      local count = tp.zeros({ 1 })
      local step = tp.compile(function() count:add_(1) end)
      tp.profile(step, { warmup = 1, repeats = 2 })
      step()
      assert.equal(4, count:item())
    end)
  end)

  it("stops watching after an error, and refuses to nest", function()
    assert.error_matches(function() tp.profile(function() error("broken") end) end, "broken")
    assert.error_matches(function() tp.profile(tp.profile, function() end) end, "inside another")
    assert.equal("The call launched nothing.", tostring(tp.profile(function() end)))
  end)
end)
