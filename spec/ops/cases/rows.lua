-- Extremes, softmax, sorting and products, written as in reductions.lua.
local NONE = "no elements"

return {
  { "x:max()", "x.max()", "", "largest(x(_, _, _))", empty = NONE },
  { "x:max(2)", "x.max(1)[0]", "I, K", "largest(x(i, _, j))" },
  { "select(2, x:min(3))", "x.min(2)[1]", "I, J", "order(x(i, j, _))[1] - 1" },
  { "x:argmax()", "x.argmax()", "", "order(x(_, _, _), -1)[1] - 1", empty = NONE },
  { "n:argmax(-1, { keepdim = true })", "n.argmax(-1, keepdim=True)", "I, J, 1", "order(n(i, j, _), -1)[1] - 1" },
  { "x:argmin(2)", "x.argmin(1)", "I, K", "order(x(i, _, j))[1] - 1" },

  { "x:softmax(-1)", "x.softmax(-1)", "I, J, K", "exp(x(i, j, k) - logsumexp(x(i, j, _)))" },
  { "x:softmax(1)", "x.softmax(0)", "I, J, K", "exp(x(i, j, k) - logsumexp(x(_, j, k)))" },
  { "x:log_softmax(3)", "x.log_softmax(2)", "I, J, K", "x(i, j, k) - logsumexp(x(i, j, _))" },
  { "x:logsumexp({ 2, 3 })", "x.logsumexp((1, 2))", "I", "logsumexp(x(i, _, _))" },

  { "x:sort()", "x.sort(stable=True)[0]", "I, J, K", "x(i, j, order(x(i, j, _))[k])" },
  { "n:argsort(2, { descending = true })", "n.argsort(dim=1, descending=True, stable=True)", "I, J, K",
    "order(n(i, _, k), -1)[j] - 1" },
  { "x:topk(2, 2)", "x.sort(dim=1, descending=True, stable=True)[0][:, :2]", "I, 2, K",
    "x(i, order(x(i, _, k), -1)[j], k)" },
  { "n:sort():searchsorted(m)", "torch.searchsorted(n.sort()[0], m)", "I, J, K", "below(n(i, j, _), m(i, j, k))" },

  { "x:matmul(w)", "x @ w", "I, J, 4", "dot(x(i, j, _), w(_, k))" },
  { "x:matmul(v)", "x @ v", "I, J", "dot(x(i, j, _), v(_))" },
  { "tp.linear(x, w:t(), w[1])", "F.linear(x, w.t(), w[0])", "I, J, 4", "dot(x(i, j, _), w(_, k)) + w(1, k)" },
  { "x:bmm(y:transpose(2, 3))", "x.bmm(y.mT)", "I, J, J", "dot(x(i, j, _), y(i, k, _))" },
  { "w:t():mm(w)", "w.t().mm(w)", "4, 4", "dot(w(_, i), w(_, j))" },
  { "v:dot(v)", "v.dot(v)", "", "dot(v(_), v(_))" },
  { "v:outer(w[1])", "v.outer(w[0])", "K, 4", "v(i) * w(1, j)" },
  { "tp.einsum('bik,bjk->jbi', x, y)", "torch.einsum('bik,bjk->jbi', x, y)", "J, I, J", "dot(x(j, k, _), y(j, i, _))" },
  { "tp.einsum('...k,kc', x, w)", "torch.einsum('...k,kc', x, w)", "I, J, 4", "dot(x(i, j, _), w(_, k))" },
  { "tp.einsum('ii,k->ki', w[{ { 1, 4 } }], v)", "torch.einsum('ii,k->ki', w[:4], v)", "K, 4", "w(j, j) * v(i)" },
  { "tp.einsum('ijk->j', x)", "torch.einsum('ijk->j', x)", "J", "sum(x(_, i, _))" },
}
