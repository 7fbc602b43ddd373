-- usage: taper bench/worker.lua FOLDER. The Taper side of the protocol in process.lua.
local json = require "taper.io.json"

package.path = arg[0]:gsub("worker%.lua$", "../?.lua;") .. package.path

local folder = arg[1]
local job = json.load(folder .. "/job.json")
local findings, measure = require("bench." .. job.kind).prepare(job)
json.save(folder .. "/ready.json", findings)
if io.read() then json.save(folder .. "/timed.json", measure()) end
