-- Reductions, written as in shapes.lua. An index `_` gives the list of all the values along that dimension.
local NONE = "no elements"

return {
  { "x:sum()", "x.sum()", "", "sum(x(_, _, _))" },
  { "x:sum(3)", "x.sum(2)", "I, J", "sum(x(i, j, _))" },
  { "x:sum(2, { keepdim = true })", "x.sum(1, keepdim=True)", "I, 1, K", "sum(x(i, _, k))" },
  { "x:sum({ 1, 2 })", "x.sum((0, 1))", "K", "sum(x(_, _, i))" },
  { "x:sum({ 1, 3 })", "x.sum((0, 2))", "J", "sum(x(_, i, _))" },
  { "mask:sum(-1)", "mask.sum(-1)", "I, J", "sum(mask(i, j, _))" },
  { "x:prod(2)", "x.prod(1)", "I, K", "product(x(i, _, j))" },
  { "x:amax(3)", "x.amax(2)", "I, J", "largest(x(i, j, _))" },
  { "x:amin(1)", "x.amin(0)", "J, K", "smallest(x(_, i, j))", empty = NONE },
  { "x:mean()", "x.mean()", "", "mean(x(_, _, _))" },
  { "x:mean(2)", "x.mean(1)", "I, K", "mean(x(i, _, j))" },
  { "x:var(3)", "x.var(2)", "I, J", "squares(x(i, j, _)) / (K - 1)" },
  { "x:std({ 2, 3 }, { correction = 0 })", "x.std((1, 2), correction=0)", "I", "sqrt(squares(x(i, _, _)) / J / K)" },
  { "x:norm()", "x.norm()", "", "norm(x(_, _, _), 2)" },
  { "x:norm(1, 3)", "x.norm(1, 2)", "I, J", "norm(x(i, j, _), 1)" },
  { "x:norm(3, 2)", "x.norm(3, 1)", "I, K", "norm(x(i, _, j), 3)" },
  { "x:norm(math.huge, 3)", "x.norm(math.inf, 2)", "I, J", "max(largest(x(i, j, _)), -smallest(x(i, j, _)))" },
  { "x:gt(1.5):any(3)", "x.gt(1.5).any(2)", "I, J", "largest(x(i, j, _)) > 1.5" },
  { "mask:all(1)", "mask.all(0)", "J, K", "sum(mask(_, i, j)) == I" },
  { "mask:count_nonzero(2)", "mask.count_nonzero(1)", "I, K", "sum(mask(i, _, j))" },
  { "x:cumsum(3)", "x.cumsum(2)", "I, J, K", "sum(x(i, j, _), k)" },
  { "n:cumsum(1)", "n.cumsum(0)", "I, J, K", "sum(n(_, j, k), i)" },
}
