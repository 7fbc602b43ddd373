-- Scans, order statistics, counts and scatter_reduce, written as in reductions.lua.
local NONE = "no elements"

return {
  { "x:cumprod(3)", "x.cumprod(2)", "I, J, K", "product(x(i, j, _), k)", ordinary = true },
  { "n:sign():cumprod(2)", "n.sign().cumprod(1)", "I, J, K", "max(-1, min(1, product(n(i, _, k), j)))" },
  { "x:logcumsumexp(2)", "x.logcumsumexp(1)", "I, J, K", "logsumexp(first(x(i, _, k), j))", ordinary = true },
  { "x:cummax(3)", "x.cummax(2)[0]", "I, J, K", "largest(first(x(i, j, _), k))" },
  { "select(2, n:cummin(2))", "n.cummin(1)[1]", "I, J, K", "last_at(first(n(i, _, k), j), smallest) - 1" },

  { "x:median(3)", "x.median(2)[0]", "I, J", "quantile(x(i, j, _), 0.5)" },
  { "select(2, n:median(2, { keepdim = true }))", "n.median(1, keepdim=True)[1]", "I, 1, K",
    "order(n(i, _, k))[ceil(J / 2)] - 1" },
  { "v:median()", "v.median()", "", "quantile(v(_), 0.5)" },
  { "x:quantile(0.3, 2)", "x.quantile(0.3, 1)", "I, K", "quantile(x(i, _, j), 0.3)", ordinary = true },
  { "x:quantile({ 0.25, 1 })", "x.quantile(x.new_tensor([0.25, 1]))", "2", "quantile(x(_, _, _), i * i / 4)",
    empty = NONE, ordinary = true },
  { "x:quantile(0.4, 3, { interpolation = 'higher', keepdim = true })",
    "x.quantile(0.4, 2, keepdim=True, interpolation='higher')", "I, J, 1",
    "quantile(x(i, j, _), ceil(0.4 * (K - 1)) / (K - 1))" },

  { "n:unique()", "n.unique()", "#distinct(n(_, _, _))", "distinct(n(_, _, _))[i]", eager = true },
  { "select(2, s[{ {}, 1 }]:unique({ return_inverse = true }))", "s[:, 0].unique(return_inverse=True)[1]", "I, K",
    "below(distinct(s(_, 1, _)), s(i, 1, j))", eager = true },
  { "select(2, s:unique({ return_counts = true }))", "s.unique(return_counts=True)[1]", "#distinct(s(_, _, _))",
    "below(s(_, _, _), i) - below(s(_, _, _), i - 1)", eager = true },
  { "s:flatten():bincount({ minlength = 8 })", "s.flatten().bincount(minlength=8)", "8",
    "below(s(_, _, _), i) - below(s(_, _, _), i - 1)" },
  { "s:flatten():bincount(x:flatten():detach())", "s.flatten().bincount(x.flatten().detach())", "I > 0 and 6 or 0",
    "sum_at(x(_, _, _), s(_, _, _), i - 1)", eager = true },

  { "x:scatter_reduce(3, ids, y, 'sum', { include_self = false })",
    "x.scatter_reduce(2, ids, y, 'sum', include_self=False)", "I, J, K",
    "sum(scattered(y(i, j, _), ids(i, j, _), k - 1, x(i, j, k)))" },
  { "x:scatter_reduce(3, ids, y, 'mean')", "x.scatter_reduce(2, ids, y, 'mean')", "I, J, K",
    "mean(scattered(y(i, j, _), ids(i, j, _), k - 1, x(i, j, k), true))" },
  { "x:scatter_reduce(3, ids, y, 'prod')", "x.scatter_reduce(2, ids, y, 'prod')", "I, J, K",
    "product(scattered(y(i, j, _), ids(i, j, _), k - 1, x(i, j, k), true))", ordinary = true },
  { "x:scatter_reduce(3, ids, y, 'amax')", "x.scatter_reduce(2, ids, y, 'amax')", "I, J, K",
    "largest(scattered(y(i, j, _), ids(i, j, _), k - 1, x(i, j, k), true))", ordinary = true },
  { "n:scatter_reduce(3, ids, m, 'amin', { include_self = false })",
    "n.scatter_reduce(2, ids, m, 'amin', include_self=False)", "I, J, K",
    "smallest(scattered(m(i, j, _), ids(i, j, _), k - 1, n(i, j, k)))" },

  { "n:char() * 20 - m:char()", "n.char() * 20 - m.char()", "I, J, K", "(n(i, j, k) * 20 - m(i, j, k) + 128) % 256 - 128" },
  { "n:char():sort(2)", "n.char().sort(1)[0]", "I, J, K", "n(i, order(n(i, _, k))[j], k)" },
  { "n:char():sum(3)", "n.char().sum(2)", "I, J", "sum(n(i, j, _))" },
  { "n:char() * x", "n.char() * x", "I, J, K", "n(i, j, k) * x(i, j, k)" },
}
