-- usage: taper bench/worker.lua FOLDER. The Taper side of the protocol in process.lua.
-- A kind's `prepare(job)` compiles, and gives the function that measures. That of training runs while others are timed,
-- so it runs no step.
local fs = require "taper.io.fs"
local json = require "taper.io.json"

package.path = arg[0]:gsub("worker%.lua$", "../?.lua;") .. package.path

local folder = arg[1]
local job = json.load(folder .. "/job.json")
local measure = require("bench." .. job.kind).prepare(job)
fs.write(folder .. "/ready", "")
if io.read() then json.save(folder .. "/timed.json", measure()) end
