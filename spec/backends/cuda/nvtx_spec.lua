local support = require "spec.support"
local tp = require "taper"

-- NVTX loads this as it would a profiler. It fills in the slots of the core module's table: mark, push and pop.
local LISTENER = [[
#include <stdio.h>
typedef void (*Function)(void);
typedef struct { size_t size; int (*table_of)(int module, Function ***table, unsigned *count); } Callbacks;
static void mark(const char *name) { printf("mark %s\n", name); }
static int push(const char *name) { return printf("push %s\n", name), 0; }
static int pop(void) { return printf("pop\n"), 0; }
int InitializeInjectionNvtx2(const void *(*export_table)(unsigned)) {
    Function **table;
    unsigned count;
    if (!((const Callbacks *)export_table(1))->table_of(1, &table, &count)) return 0;
    *table[2] = (Function)mark, *table[9] = (Function)push, *table[11] = (Function)pop;
    return 1;
}
]]

local function heard(script)
  local source = support.file("listener.c", LISTENER)
  assert.same({ "", 0 }, { support.run({ "cc", "-shared", "-fPIC", source, "-o", source .. ".so" }) })
  local prelude = 'local tp = require "taper"; local nvtx = tp.cuda.nvtx; '
  return (support.run({ "env", "NVTX_INJECTION64_PATH=" .. source .. ".so", support.command, "-e", prelude .. script }))
end

describe("NVTX", function()
  it("passes on results and errors with no profiler", function()
    assert.same({ 2, 3 }, { tp.cuda.nvtx.range("work", function(a) return a + 1, a + 2 end, 1) })
    assert.error_matches(function() tp.cuda.nvtx.range("work", error, "stop") end, "stop")
    assert.error_matches(function() tp.cuda.nvtx.push(5) end, "expected a string")
  end)

  if (select(2, tp.cuda.is_available()) or ""):find("no CUDA support") then
    return pending("reaches a profiler: this build had no CUDA headers")
  end

  it("reaches a profiler, and closes a range on an error", function()
    local script = 'nvtx.push("a"); pcall(nvtx.range, "b", error); nvtx.mark("c"); nvtx.pop()'
    assert.equal("push a\npush b\npop\nmark c\npop\n", heard(script))
  end)

  it("closes the ranges of a trace that fails", function()
    local script = 'pcall(tp.compile(function() tp.probe.range("a", tp.nn.Linear(2, 2), tp.ones({ 3 })) end))'
    assert.equal("push a\npush Linear forward\npop\npop\n", heard(script))
  end)

  it("wraps a module's forward, also one that fails", function()
    local script = "local layer = tp.nn.Linear(2, 2); layer(tp.ones({ 2 })); pcall(layer, tp.ones({ 3 }))"
    assert.equal(("push Linear forward\npop\n"):rep(2), heard(script))
  end)
end)
