-- What a random program can do. A move has a weight, texts to choose from, and what bounds.lua must know of it.
--
-- In a text: $a $b $c are any tensors; $f is a bool one, $i an integer one, and $x a leaf that requires gradients;
-- $D and $E are dimensions of $a, $K is "keepdim or not", $N a small whole number, $R a fraction and $T a dtype.
--
-- `bound(a, b, c, n)` gets the largest sizes of the operands' elements and how many elements meet in each result. It
-- gives the largest size of a result, how much it can change with its operands, and how much that slope can.
--   whole    whole numbers give whole numbers       copies   it only moves or chooses values
--   sums     the order of its sums is free          jumps    its value is discontinuous
--   kinks    its gradient is discontinuous          writes   it changes $a
--   curve    a smooth function of $a, whose bound is measured; `rough` if a GPU may approximate it to 11 bits
--   gathers  one element of an operand may reach many results
local max = math.max

local function same(a, b, c) return max(a, b, c), 1 end
local function total(a, b, c) return a + b + c, 1 end
local function product(a, b) return a * b, max(a, b), 1 end
local function summed(a, _, _, n) return a * n, n end
local function chained(a, _, _, n) return a * (n + 1) * n, n + 1 end -- n roundings of up to n + 1 terms
local function truth() return 1, 0 end

return {
  { 8, "$a + $b", "$a - $b", bound = total, whole = true },
  { 6, "$a * $b", bound = product, whole = true },
  { 1, "$a:square()", "$a ^ 2", bound = function(a) return a * a, 2 * a, 2 end, whole = true },
  { 3, "$a + $N", "$N - $a", "$a * $N", "-$a", bound = function(a) return 3 * a + 3, 3 end, whole = true },
  { 3, "$a * $R", "$a + $R", "$a / 3", bound = function(a) return a + 1, 1 end },
  { 1, "$a:addcmul($b, $c)", bound = function(a, b, c) return a + b * c, max(b, c), 1 end, whole = true },
  { 1, "$a:lerp($b, $R)", bound = function(a, b) return 2 * (a + b), 2 end },
  { 2, "$a / ($b:float():square() + 1)", bound = function(a) return a, a, 3 * a end },
  { 1, "$a:atan2($b:float():square() + 1)", bound = function(a, b) return 2, 2 * b, 8 * max(a, b) ^ 2 end },
  { 3, "$a:maximum($b)", "$a:minimum($b)", "$a:clamp_min($b)", "$a:clamp($b, $c)", "$a:relu()", "$a:abs()",
    bound = same, whole = true, kinks = true },
  { 2, "$a:clamp(-2, 2)", bound = function() return 2, 1 end, whole = true, kinks = true },
  { 3, "$f:where($a, $b)", "$a:masked_fill($f, 1)", bound = same, whole = true },

  { 6, "$a:exp()", "$a:exp2()", "$a:expm1()", "$a:sin()", "$a:cos()", "$a:atan()", "$a:sinh()", "$a:cosh()", "$a:erf()",
    "$a:sigmoid()", "$a:silu()", "$a:gelu()", "($a + 0.5) ^ 3", "($a:sin() * 0.5):tan()", "($a:sin() * 0.5):asin()",
    "($a:sin() * 0.5):acos()", "($a + 8.5):log()", "($a + 8.5):log2()", "($a + 8.5):log10()", "($a + 8.5):log1p()",
    "($a + 8.5):sqrt()", "($a + 8.5):rsqrt()", "($a + 8.5):reciprocal()", "($a + 8.5) ^ 1.5",
    "$a:asinh()", "($a + 8.5):acosh()", "($a:sin() * 0.5):atanh()", "$a:erfc()", "$a:logaddexp(0.5)",
    "tp.recompute(function(h) return h:sin() * h end, $a)", curve = true },
  { 1, "(function(h) return tp.grad(tp.grad(h:sin():sum(), h, { create_graph = true })[1]:sum(), h)[1] end)"
    .. "($a:detach():requires_grad_())", bound = function() return 1, 1 end, tame = true },
  { 1, "$a:tanh()", "$a:gelu({ approximate = 'tanh' })", curve = true, rough = true },

  { 3, "$a:lt($b)", "$a:ge($b)", "$a:eq($b)", "$a:ne($N)", "$a:gt($R)", "$a:le(0)", "$a:logical_not()", "$a:isnan()",
    "$a:isfinite()", "$a:isinf()", "$a:logical_and($b)", "$a:logical_or($b)", "$a:logical_xor($b)", "$a:sign()",
    bound = truth, jumps = true },
  { 1, "$a:floor()", "$a:ceil()", "$a:round()", "$a:trunc()", "$a:floor_divide(3)", "$a:long()", "$a:int()",
    bound = function(a) return a + 1, 0 end, jumps = true },
  { 1, "$a % 3", "$a:frac()", "$a:copysign($b + 0)", bound = function(a) return a + 3, 1 end,
    jumps = true, fractions = true },
  { 1, "$a:bitwise_and($b)", "$a:bitwise_or($b)", "$a:bitwise_xor($b)", "$a:bitwise_left_shift(1)",
    "$a:bitwise_right_shift(1)", "$a:byte()", "$a:char()",
    bound = function(a, b) return 2 * (a + b), 0 end, jumps = true },
  { 5, "$a:to($T)", bound = same, copies = true },
  { 2, "$a:to('e4m3'):to($T)", "$a:to('e5m2'):to($T)", "tp.hif8.cast($a):dequantize()", "tp.hif8.cast($a)",
    "tp.hif8.cast($a, { rounding = 'hybrid' }):dequantize()", "tp.hif8.cast($a, { rounding = 'stochastic' }):float()",
    "tp.quantize($a, 'e4m3')", "tp.quantize($a, 'e5m2', { rounding = 'stochastic' })",
    bound = function(a) return 1.5 * a, 1 end, jumps = true, fractions = true, narrows = true },

  { 7, "$a:transpose($D, $E)", "$a:chunk(2, $D)[1]", "$a:chunk(2, $D)[2]", "$a:chunk(3, $D)[2]", "$a:select($D, -1)",
    "$a:narrow($D, 2, $a:size($D) - 1)", "$a[{ '...', { 1, -1, 2 } }]", "$a[{ { 2, -1, 3 } }]", "$a:unsqueeze($D)",
    "$a:flatten($D, $E)", "$a:flatten()", "$a:reshape_as($b)", "$a:unflatten($D, { -1, 2 })", "$a:expand_as($b)",
    "$a:squeeze()", "$a:movedim($D, $E)", "$a:diagonal(0, $D, $E)", "$a:detach()", bound = same, copies = true },
  { 4, "$a:clone()", "$a:contiguous()", "$a:flip($D)", "tp.cat({ $a, $b }, $D)", "tp.cat({ $a, $b, $a }, $D)",
    "tp.stack({ $a, $b }, $D)", "$a:roll($N, $D)", "$a:tile({ 2 })", "$a:repeat_interleave(2, $D)", "$a:pad({ 1, 2 })",
    "$a:tril()", bound = same, copies = true, fans = 2 },

  { 8, "$a:sum($D, $K)", "$a:sum(-1, { keepdim = true })", "$a:sum({ $D, $E }, $K)", "$a:sum()",
    "$a:sum($D, { dtype = 'float32' })", bound = summed, whole = true, sums = true },
  { 3, "$a:mean($D, $K)", "$a:mean(-1, { keepdim = true })", "$a:mean()", bound = same, sums = true },
  { 1, "$a:var($D, { correction = 0, keepdim = true })",
    bound = function(a) return 4 * a * a, 8 * a, 8 end, sums = true },
  { 1, "$a:detach():sign():prod($D, $K)", bound = truth, jumps = true },
  { 3, "$a:amax($D, $K)", "$a:amin($D, $K)", "$a:amax()", "$a:abs():amax()", "$a:max($D, $K)",
    bound = same, copies = true, kinks = true, gathers = true },
  { 1, "$a:any($D, $K)", "$a:all($D, $K)", "$a:isfinite():all()", bound = truth, jumps = true },
  { 2, "$a:argmax($D, $K)", "$a:argmin($D, $K)", "$a:argsort($D)",
    bound = function(_, _, _, n) return n, 0 end, jumps = true },
  { 1, "$a:cumsum($D)", bound = summed, whole = true, sums = true },
  { 1.5,
    "select(2, tp.scan(function(h, x) return h + x, h + x end, tp.zeros_like($a:select($D, 1)), $a:movedim($D, 1)))",
    "(tp.scan(function(h, x) return x - h end, $a:select($D, -1), $a:movedim($D, 1), { reverse = true }))",
    bound = chained, whole = true, sums = true, fans = 2, gathers = true },
  { 1.5, "select(2, tp.scan(function(h, x) return h:maximum(x), h:amax() end, $a:select($D, 1), $a:movedim($D, 1)))",
    "select(2, tp.scan(function(h, x) return x:flip(-1), h end, $a:select($D, -1), $a:movedim($D, 1)))",
    "select(2, tp.scan(function(h, x) return h:minimum(x):maximum($b:type_as(h)), h end, $a[1], $a))",
    bound = same, copies = true, kinks = true, gathers = true, fans = 2 },
  { 0.3, "$a:detach():sign():cumprod($D)", bound = truth, jumps = true },
  { 0.5, "$a:cummax($D)", "$a:cummin($D)", "$a:median($D, $K)", "$a:quantile(0.3, $D, { interpolation = 'lower' })",
    bound = same, copies = true, kinks = true, gathers = true },
  { 0.3, "$a:logcumsumexp($D)", bound = function(a) return 2 * a + 16, 2, 2 end,
    sums = true, tame = true, gathers = true },
  { 0.3, "($a:flatten():long() % 5):bincount({ minlength = 5 }):gt(2)", bound = truth, jumps = true },
  { 0.3, "$a:scatter_reduce($D, ($i:long() % $a:size($D)):expand_as($a), $b:type_as($a):expand_as($a), 'amax')",
    bound = same, copies = true, kinks = true, gathers = true },
  { 2, "$a:softmax($D)", "$a:softmax(-1)", bound = function(a) return 1, 2, 6 + a end, sums = true, tame = true },
  { 2, "$a:log_softmax($D)", "$a:logsumexp($D, $K)", bound = function(a) return 2 * a + 16, 2, 2 end,
    sums = true, tame = true, gathers = true },

  { 3, "$a:gather($D, ($i:long() % $a:size($D)):expand_as($a))",
    "$a:index_select($D, $i:flatten():long() % $a:size($D))",
    "$a[$i:long() % #$a]", "$a:scatter($D, ($i:long() % $a:size($D)):expand_as($a), 1)",
    bound = same, copies = true, gathers = true },
  { 1, "$a:sort($D)", bound = same, copies = true, kinks = true },
  { 2, "$a:scatter_add($D, ($i:long() % $a:size($D)):expand_as($a), $b:type_as($a):expand_as($a))",
    bound = function(a, b, _, n) return a + b * n, n end, whole = true, sums = true },
  { 3, "$a:matmul($b:type_as($a))", "$a:matmul($b:type_as($a):transpose(-1, -2))",
    "tp.linear($a, $b:type_as($a), $c:type_as($a))",
    bound = function(a, b, c, n) return a * b * n + c, max(a, b) * n, n end, whole = true, sums = true },
  { 2, "tp.nn.conv1d($a, tp.ones({ $a:size(-2), 1, 2 }):type_as($a), nil, { groups = $a:size(-2), padding = 1 })",
    "tp.nn.conv_transpose1d($a, tp.ones({ $a:size(-2), 1, 2 }):type_as($a), nil, { groups = $a:size(-2) })",
    "tp.nn.conv1d($a, tp.eye($a:size(-2) % 99):type_as($a):unsqueeze(3))",
    bound = function(a) return 2 * a, 2 end, whole = true, sums = true, fans = 2 },
  { 1.5, "tp.linalg.solve(tp.eye($a:size(-2) % 99):type_as($a):flip(1), $a)",
    "tp.linalg.solve_triangular(-tp.eye($a:size(-2) % 99):type_as($a), $a, { upper = true })",
    "tp.linalg.inv(tp.eye($a:size(-2) % 99):type_as($a):roll(1, 1)):matmul($a)",
    "tp.linalg.qr(tp.eye($a:size(-2) % 99):type_as($a):flip(1)):matmul($a)",
    bound = same, whole = true, sums = true },
  { 0.5, "tp.linalg.cholesky(tp.eye(2) * $a:gt(0):float():mul(3):add(1):unsqueeze(-1):unsqueeze(-1)):round()",
    bound = function() return 2, 0 end, jumps = true },
  { 0.5, "tp.nn.interpolate($a, { scale_factor = 2 })", bound = same, copies = true, fans = 8 },
  { 0.5, "tp.nn.huber_loss($a, $b:type_as($a):expand_as($a), { reduction = 'none' })",
    bound = function(a, b) return a + b + 1, 2 + a + b, 2 end },
  { 0.5, "tp.nn.binary_cross_entropy_with_logits($a, $f:type_as($a):expand_as($a), { reduction = 'none' })",
    "tp.nn.kl_div($a, $f:type_as($a):expand_as($a), { reduction = 'none' })",
    bound = function(a) return a + 1, 1, 1 end, tame = true },
  { 0.5, "tp.nn.normalize($a, { dim = $D, eps = 1 })", "tp.nn.group_norm($a, 1, nil, nil, { eps = 1 })",
    "tp.nn.cosine_similarity($a, $b:type_as($a), { dim = $D, eps = 1 })",
    bound = function(a, _, _, n) return 2 * a + 1, 2 + n, 6 + n end,
    sums = true, tame = true, kinks = true, gathers = true },
  { 0.5, "tp.nn.max_pool2d($a, 3, { stride = 2, padding = 1 })", bound = same, copies = true, kinks = true, fans = 4 },

  { 2, "tp.rand_like($a)", "tp.rand($a:shape()):lt(0.3)", "tp.randint(-1, 2, $a:shape())", "tp.ones_like($a)",
    "tp.arange(0, $a:size($D)) % 2", bound = truth, fresh = true },
  { 1, "tp.randn($a:shape())", bound = function() return 6, 0 end, fresh = true, inexact = true },

  { 5, "$a:add_($b)", "$a:sub_($b)", "tp.when($f:any(), $a.add_, $a, $b)", bound = total, whole = true, writes = true },
  { 1, "tp.when($f:any(), function() return $a:copy_($a:matmul(tp.eye($a:size(-1)):type_as($a):flip(1))) end)",
    bound = same, whole = true, writes = true, sums = true },
  { 2, "$a:mul_($b)", bound = product, whole = true, writes = true },
  { 4, "$a:copy_($b:type_as($a))", "$a:copy_($a:flip($D))", "$a:copy_($a:transpose($D, $E))", "$a:fill_(1)",
    "$a:masked_fill_($f, 0)", "tp.when($f:all(), $a.zero_, $a)",
    "$a:index_fill_($D, $i:flatten():narrow(1, 1, math.min(9, $i:numel())):long() % $a:size($D), 1)",
    "$a[{ { 2, -1 } }]:copy_($a[{ { 1, -2 } }])", bound = same, copies = true, writes = true, fans = 2 },

  -- generate.lua counts on this move being the last.
  { 8, "tp.grad($a, $x, { grad_outputs = $b:detach():type_as($a):expand_as($a), retain_graph = true })[1]",
    "tp.grad($a, $x, { grad_outputs = tp.ones_like($a), retain_graph = true })[1]",
    "tp.grad($a, $x, { grad_outputs = tp.ones_like($a), create_graph = true })[1]:detach()",
    "$x.grad == nil and ($a:backward(tp.ones_like($a), { retain_graph = true }) or $x.grad)", differentiates = true },
}
