-- busted's output: a line for each file, then each failure, then the counts.
local busted = require "busted"
local core = require "taper.internal.core"
local support = require "spec.support"

return function()
  local handler = require("busted.outputHandlers.base")()
  local started, before

  local function counts()
    return { handler.successesCount, handler.failuresCount + handler.errorsCount, handler.pendingsCount }
  end

  local function on(event, fn)
    busted.subscribe(event, function(...)
      fn(...)
      io.stdout:flush()
      return nil, true
    end)
  end

  on({ "file", "start" }, function(file)
    started, before = core.C.tp_clock(), counts()
    io.write(("%-51s "):format(file.name))
  end)

  on({ "file", "end" }, function()
    for i, word in ipairs({ "ok", "FAILED", "skipped" }) do
      local count = counts()[i] - before[i]
      if count > 0 then io.write(count, " ", word, ", ") end
    end
    print(("%.1f s"):format(core.C.tp_clock() - started))
  end)

  on({ "exit" }, function()
    support.clean_up()
    for _, list in ipairs({ handler.failures, handler.errors }) do
      for _, fault in ipairs(list) do
        print(("\nFAILED %s\n%s"):format(fault.name, tostring(fault.message)))
        if list == handler.errors and fault.trace and fault.trace.traceback then print(fault.trace.traceback) end
      end
    end
    print(("\n%d passed, %d failed, %d skipped"):format(unpack(counts())))
  end)

  return handler
end
