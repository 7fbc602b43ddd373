local GPT = require "taper.models.gpt"
local fs = require "taper.io.fs"
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

local STEPS, BATCH, LENGTH = 20, GPT.batch_sizes.tiny, GPT.presets.tiny.context

local function batches(size)
  local text = tp.frombytes(fs.read("spec/cross/training.py"), "uint8"):long()
  return text[tp.randint(0, text:numel() - LENGTH, { STEPS, size, 1 }) + tp.arange(0, LENGTH + 1)]
end

testing.each_device(function(device)
  for dtype, tolerance in pairs({ float32 = 1e-3, bfloat16 = 2e-2 }) do
    it(("the tiny GPT's losses follow PyTorch's within %g in #%s"):format(tolerance, dtype), function()
      tp.seed(1)
      local model, path = GPT("tiny"), support.folder() .. "/start.safetensors"
      local start = model:state_dict()
      -- PyTorch's bfloat16 takes seconds a step on a CPU without instructions for it.
      start.batches = batches(device == "cpu" and dtype == "bfloat16" and 2 or BATCH)
      tp.save(path, start)
      local printed = support.python(fs.read("spec/cross/training.py"), path, device, dtype)

      -- The benchmark's rate. At 1e-3 with no warm-up the loss can spike, and there any two roundings part ways.
      local opt = tp.optim.AdamW(model:parameters(), { lr = 3e-4, betas = { 0.9, 0.95 }, weight_decay = 0.1 })
      local step = tp.compile(function(batch)
        local loss = tp.amp.autocast(
          { dtype = dtype },
          function() return nn.cross_entropy(model(batch:narrow(2, 1, LENGTH)), batch:narrow(2, 2, LENGTH)) end
        )
        loss:backward()
        nn.clip_grad_norm_(model:parameters(), 1)
        opt:step()
        opt:zero_grad()
        return loss
      end)
      local ours, theirs = {}, {}
      for line in printed:gmatch("%S+") do
        theirs[#theirs + 1], ours[#ours + 1] = tonumber(line), step(start.batches[#ours + 1]):item()
      end
      local apart = (tp.tensor(ours) - tp.tensor(theirs)):abs():amax():item()
      print(
        ("\n%s %s: loss %.4f to %.4f, at most %.1e from PyTorch's"):format(device, dtype, ours[1], ours[STEPS], apart)
      )
      assert.close(ours, theirs, { atol = tolerance })
      assert.is_true(ours[STEPS] < ours[1] - 1)
    end)
  end
end)
