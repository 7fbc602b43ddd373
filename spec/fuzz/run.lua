-- Runs the random programs of a range of seeds, and prints each failure as a short script.
local argparse = require "argparse"
local check = require "spec.fuzz.check"
local generate = require "spec.fuzz.generate"
local shrink = require "spec.fuzz.shrink"
local support = require "spec.support"

local clock = require("taper.internal.core").C.tp_clock

local parser = argparse("taper spec/fuzz/run.lua", "Holds compiled random programs to the plain evaluator.")
parser:argument("first", "The first seed."):convert(tonumber)
parser:argument("last", "The last seed."):args("?"):convert(tonumber)
parser:option("--device", "Where to run them.", "cpu")
parser:option("--seconds", "Start no program, and stop shrinking, after this long.", "inf"):convert(tonumber)
parser:option("--most-elements", "Leave out larger sizes.", "inf"):convert(tonumber)
parser:option("--ways", "Run only these."):args("+"):choices({ "eager", "exact", "region", "fast" })
parser:flag("--verbose", "Print each seed as it starts.")
parser:flag("--crash", "Shrink the first seed, which kills the process, in child processes.")
local args = parser:parse(arg)

local deadline = clock() + args.seconds
local function in_time() return clock() < deadline end

local function crashes(p)
  if not require("spec.fuzz.program").analyse(p) then return nil end
  for _, way in ipairs({ "fast", "exact", "region", "eager" }) do
    local failure = { way = way, against = "evaluator", text = way .. " kills the process" }
    local _, status = support.taper(support.file("crash.lua", check.script(p, args.device, failure)))
    if status > 128 then return failure end
  end
end

local ran, failed, tally = 0, 0, { equal = 0, bounded = 0, unchecked = 0, refused = 0 }
for seed = args.first, args.last or args.first do
  if not in_time() then break end
  if args.verbose then io.stderr:write("seed ", seed, "\n") end
  local p = generate(seed, args.most_elements)
  local failure = args.crash and crashes(p) or check.run(p, args.device, { ways = args.ways, tally = tally })
  if failure then
    local small, final = shrink(
      p,
      failure,
      function(candidate)
        return in_time()
          and (args.crash and crashes(candidate) or check.run(candidate, args.device, { like = failure }))
      end
    )
    print(check.script(small, args.device, final))
    io.stdout:flush()
    failed = failed + 1
  end
  ran = ran + 1
end
support.clean_up()
print(
  ("%d programs from seed %d on %s, %d failed, %d refused; outputs: %d equal, %d bounded, %d unchecked"):format(
    ran,
    args.first,
    args.device,
    failed,
    tally.refused,
    tally.equal,
    tally.bounded,
    tally.unchecked
  )
)
os.exit(failed == 0 and 0 or 1)
