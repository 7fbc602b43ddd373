-- Layers and losses against PyTorch: values and gradients, on empty, odd and strided shapes.
local arguments = require "taper.internal.arguments"
local oracle = require "spec.cross.oracle"
local testing = require "taper.testing"
local tp = require "taper"

local nn = tp.nn

-- Each line has Taper's call and PyTorch's. `x` and `y` are images (batch, 4, 7, 5), `v` and `u` are vectors of 5, `w`
-- is a pool of weights, and `labels` (batch, 4) are below 5, or ignored. With no target, PyTorch's mean loss is NaN.
local LINES = {
  { "nn.AdaptiveAvgPool2d({ 3, 2 })(x)", "F.adaptive_avg_pool2d(x, (3, 2))" },
  { "nn.BatchNorm2d(4):to(x:dtype())(x)", "torch.nn.BatchNorm2d(4, dtype=x.dtype)(x)", needs_batch = true },
  { "nn.layer_norm(x, v, u)", "F.layer_norm(x, (5,), v, u)" },
  { "nn.rms_norm(x, v)", "F.rms_norm(x, (5,), v, 1e-5)" },
  { "nn.group_norm(x:transpose(2, 4), 5, v, u)", "F.group_norm(x.transpose(1, 3), 5, v, u)" },
  { "nn.group_norm(x, 2)", "F.group_norm(x, 2)" },
  {
    "nn.scaled_dot_product_attention(x, y:narrow(2, 1, 2), y:narrow(2, 3, 2), { causal = true })",
    "F.scaled_dot_product_attention(x, y[:, :2], y[:, 2:], is_causal=True, enable_gqa=True)",
  },
  {
    "nn.cross_entropy(x:select(3, 1), labels, { label_smoothing = 0.1 })",
    "F.cross_entropy(x[:, :, 0].flatten(0, 1), labels.flatten(), label_smoothing=0.1).nan_to_num()",
  },
  {
    "nn.linear_cross_entropy(x:select(3, 1), v:unsqueeze(2) * u, labels, { softcap = 2, chunks = 3 })",
    "F.cross_entropy(2 * (F.linear(x[:, :, 0].flatten(0, 1), v.outer(u)) / 2).tanh(), labels.flatten()).nan_to_num()",
  },
  {
    "nn.cross_entropy(x, y:softmax(-1), { label_smoothing = 0.1 })",
    "F.cross_entropy(x.flatten(0, 2), y.softmax(-1).flatten(0, 2), label_smoothing=0.1)",
  },
  { "nn.HuberLoss({ delta = 0.7 })(x, y)", "F.huber_loss(x, y, delta=0.7)" },
  {
    "nn.BCEWithLogitsLoss({ reduction = 'none', weight = v:detach():abs(), pos_weight = u:detach():exp() })"
      .. "(30 * x, y:sigmoid()) / 100",
    "F.binary_cross_entropy_with_logits(30 * x, y.sigmoid(), v.detach().abs(), reduction='none', "
      .. "pos_weight=u.detach().exp()) / 100",
  },
  {
    "nn.KLDivLoss({ reduction = 'batchmean' })(x:log_softmax(-1), y:softmax(-1))",
    "F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction='batchmean')",
  },
  { "nn.kl_div(x, y, { reduction = 'none', log_target = true })", "F.kl_div(x, y, reduction='none', log_target=True)" },
  { "nn.normalize(x) + nn.normalize(y, { p = 1, dim = -1 })", "F.normalize(x) + F.normalize(y, p=1, dim=-1)" },
  { "nn.cosine_similarity(x, y:narrow(3, 1, 1))", "F.cosine_similarity(x, y[:, :, :1])" },
  {
    "nn.interpolate(nn.interpolate(x, { scale_factor = 1.7 }), { size = { 5, 23 } })",
    "F.interpolate(F.interpolate(x, scale_factor=1.7), size=(5, 23))",
  },
  {
    "nn.interpolate(x:select(3, 1), { size = 11, mode = 'linear', align_corners = true })",
    "F.interpolate(x[:, :, 0], size=11, mode='linear', align_corners=True)",
  },
  {
    "nn.interpolate(x, { scale_factor = { 1.5, 0.6 }, mode = 'bilinear' })",
    "F.interpolate(x, scale_factor=(1.5, 0.6), mode='bilinear')",
  },
  { "nn.interpolate(x, { size = { 4, 9 }, mode = 'bicubic' })", "F.interpolate(x, size=(4, 9), mode='bicubic')" },
  {
    "nn.interpolate(x, { scale_factor = 1.6, mode = 'bicubic', align_corners = true })",
    "F.interpolate(x, scale_factor=1.6, mode='bicubic', align_corners=True)",
  },
  {
    "nn.interpolate(x:unsqueeze(2), { size = 3, mode = 'trilinear' })",
    "F.interpolate(x[:, None], size=3, mode='trilinear')",
  },
  {
    "recurrent(nn.LSTM(5, 2, { num_layers = 2, bidirectional = true }), w, x:select(2, 1):transpose(1, 2), "
      .. "y:select(3, 1):transpose(1, 2):narrow(3, 1, 4):chunk(2, 3))",
    "recurrent(torch.nn.LSTM(5, 2, num_layers=2, bidirectional=True), w, x[:, 0].transpose(0, 1), "
      .. "y[:, :, 0, :4].transpose(0, 1).chunk(2, 2))",
  },
  {
    "recurrent(nn.GRU(5, 3, { num_layers = 2, batch_first = true }), w, x:select(2, 1))",
    "recurrent(torch.nn.GRU(5, 3, num_layers=2, batch_first=True), w, x[:, 0])",
  },
}

local FORMS = {
  { name = "odd sizes of float32", batch = 3, dtype = "float32" },
  { name = "strided inputs of float64", batch = 2, dtype = "float64", strided = true },
  { name = "an empty batch of float32", batch = 0, dtype = "float32" },
}

---A recurrent layer's output and last state, with its parameters cut from `weights` in the order of their names.
local function recurrent(layer, weights, ...)
  local own, at = layer:to(weights:dtype()):state_dict(), 1
  for _, name in ipairs(arguments.sorted_keys(own)) do
    rawset(layer, name, weights:narrow(1, at, own[name]:numel()):reshape(own[name]:shape()))
    at = at + own[name]:numel()
  end
  local output, state = layer(...)
  return tp.cat({ output:flatten(), (tp.is_tensor(state) and state or tp.cat(state)):flatten() })
end

local function operands(form)
  tp.seed(1)
  local function new(...)
    local x = tp.randn({ ... }, { dtype = form.dtype, device = "cpu" })
    return form.strided and tp.stack({ x, x }, -1):select(-1, 2) or x
  end
  local labels = tp.randint(-1, 5, { form.batch, 4 }, { device = "cpu" })
  return { x = new(form.batch, 4, 7, 5), y = new(form.batch, 4, 7, 5), v = new(5), u = new(5), w = new(300),
    labels = labels:masked_fill(labels:lt(0), -100) }
end

local trials = {}
for _, form in ipairs(FORMS) do
  local named = operands(form)
  for _, line in ipairs(LINES) do
    local case, inputs = { torch = line[2], uses = {} }, {}
    for _, name in ipairs(arguments.sorted_keys(named)) do
      if line[1]:find("%f[%w_]" .. name .. "%f[^%w_]") then
        case.uses[#inputs + 1], inputs[#inputs + 1] = name, named[name]
      end
    end
    local source = "local nn, recurrent = ... return function(%s) return (%s) end"
    case.fn = assert(loadstring(source:format(table.concat(case.uses, ", "), line[1]), line[1]))(nn, recurrent)
    if form.batch > 0 or not line.needs_batch then
      trials[#trials + 1] = { name = line[1] .. " on " .. form.name, case = case, inputs = inputs }
    end
  end
end

testing.each_device(function(device) oracle.declare(it, trials, device) end)
