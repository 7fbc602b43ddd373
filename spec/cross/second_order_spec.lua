-- A Hessian-vector product and a gradient penalty of a small transformer block, against PyTorch's.
local support = require "spec.support"
local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

local ORACLE = [[
import sys
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.nn.attention import SDPBackend, sdpa_kernel

t = load_file(sys.argv[1])
names = ["gain", "shift", "qkv", "up", "head"]
x, weights = t["x"].requires_grad_(), [t[name].requires_grad_() for name in names]
q, k, v = F.linear(F.layer_norm(x, (8,), t["gain"], t["shift"]), t["qkv"]).view(2, 5, 3, 2, 4).permute(2, 0, 3, 1, 4)
with sdpa_kernel(SDPBackend.MATH):
    h = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
h = F.gelu(F.linear(F.rms_norm(h, (8,), eps=1e-5), t["up"]), approximate="tanh")
loss = F.cross_entropy(F.linear(h, t["head"]).flatten(0, 1), t["labels"].flatten(), label_smoothing=0.1)
slope, *grads = torch.autograd.grad(loss, [x, *weights], create_graph=True)
along = sum((grad * weight.detach().cos()).sum() for grad, weight in zip(grads, weights))
penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
found = [*torch.autograd.grad(along, weights, retain_graph=True), *torch.autograd.grad(penalty, weights)]
save_file({str(i): y.contiguous() for i, y in enumerate(found, 1)}, sys.argv[2])
]]

local SHAPES = { x = { 2, 5, 8 }, gain = { 8 }, shift = { 8 }, qkv = { 24, 8 }, up = { 12, 8 }, head = { 7, 12 } }

local function second_derivatives(t)
  local weights = { t.gain, t.shift, t.qkv, t.up, t.head }
  local qkv = tp.linear(nn.layer_norm(t.x, t.gain, t.shift), t.qkv):view({ 2, 5, 3, 2, 4 }):permute({ 3, 1, 4, 2, 5 })
  local h = t.x + nn.scaled_dot_product_attention(qkv[1], qkv[2], qkv[3], { causal = true }):transpose(2, 3):flatten(3)
  h = tp.linear(nn.rms_norm(h), t.up):gelu({ approximate = "tanh" })
  local loss = nn.cross_entropy(tp.linear(h, t.head), t.labels, { label_smoothing = 0.1 })
  local grads, along = tp.grad(loss, { t.x, unpack(weights) }, { create_graph = true }), 0
  for i, weight in ipairs(weights) do
    along = along + (grads[i + 1] * weight:detach():cos()):sum()
  end
  local penalty = (grads[1]:flatten(2):norm(2, 2) - 1):square():mean()
  return tp.grad(along, weights, { retain_graph = true }), tp.grad(penalty, weights)
end

describe("second derivatives", function()
  local folder, expected

  setup(function()
    tp.seed(3)
    local tensors = { labels = tp.randint(0, 7, { 2, 5 }, { device = "cpu" }) }
    for _, name in ipairs(require("taper.internal.arguments").sorted_keys(SHAPES)) do
      tensors[name] = tp.randn(SHAPES[name], { dtype = "float64", device = "cpu" }) / 2
    end
    folder = support.folder()
    tp.save(folder .. "/in.safetensors", tensors)
    support.python(ORACLE, folder .. "/in.safetensors", folder .. "/out.safetensors")
    expected = tp.load(folder .. "/out.safetensors")
  end)

  testing.each_device(function()
    for form, run in pairs({ eager = second_derivatives, compiled = tp.compile(second_derivatives) }) do
      it("are PyTorch's, " .. form, function()
        local tensors = tp.load(folder .. "/in.safetensors")
        for name in pairs(SHAPES) do
          tensors[name].requires_grad = true
        end
        local products, penalties = run(tensors)
        for i = 1, 5 do
          assert.close(products[i], expected[tostring(i)], { rtol = 1e-9, atol = 1e-11 })
          assert.close(penalties[i], expected[tostring(5 + i)], { rtol = 1e-9, atol = 1e-11 })
        end
      end)
    end
  end)
end)
