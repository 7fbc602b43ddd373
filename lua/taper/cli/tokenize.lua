-- taper tokenize: streams text, JSON Lines or Parquet into token shards.
local argparse = require "argparse"
local count = require("taper.lab.flags").COUNT
local text = require "taper.internal.text"
local tp = require "taper"
local utf8 = require "taper.internal.utf8"

return function(args)
  local parser = argparse("taper tokenize", "Streams text, JSON Lines or Parquet into token shards, on all cores.\n"
    .. "After a kill, the same command goes on from the last whole shard."):help_max_width(100)
  parser:option("--data", "A file, a folder, a glob in quotes, or a mixture: PATH=WEIGHT,PATH=WEIGHT."):count(1)
    :overwrite(false)
  parser:option("--tokenizer", "A model's folder or name, a tokenizer.json, or 'bytes'."):count(1)
  parser:option("--out", "A new or empty folder, which taper train then takes as --data."):count(1)
  parser:option("--field", "The field of JSON records, or the Parquet column, that holds the text.", "text")
  parser:option("--encoding", "Of text that is not UTF-8, such as latin1.")
  parser:option("--shard-tokens", "Tokens in each shard. (default: 100000000)", nil, count)
  parser:option("--workers", "Processes that tokenize. By default one for each core, up to 32.", nil, count)
  parser:flag("--quiet", "Print nothing.")
  local given = parser:parse(args)
  local result = tp.data.tokenize(given.data, given.out, {
    tokenizer = given.tokenizer ~= "bytes" and tp.tokenizer.load(given.tokenizer) or nil,
    field = given.field, encoding = given.encoding, shard_tokens = given.shard_tokens, workers = given.workers,
    quiet = given.quiet,
  })
  if given.quiet then return 0 end
  print(("%d tokens to train on and %d to validate on, in %s in %s"):format(result.tokens, result.validation_tokens,
    text.count(result.shards, "shard"), utf8.printable(given.out)))
  return 0
end
