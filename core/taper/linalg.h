/* Factorisations and solves of float32 or float64 matrices, with PyTorch's meaning and gradients. A matrix is the last
 * two dimensions of a tensor. Any before them are a batch, and the batches of two operands broadcast.
 *
 * A matrix that cannot be factorised is reported as a bad index is: at once on the CPU, and at a GPU's next read. */

/* The lower factor, from the lower triangle of `a`. */
tp_tensor *tp_cholesky(tp_tensor *a);
/* The x of a x = b, reading one triangle of `a`, and with `unit` taking its diagonal for ones. */
tp_tensor *tp_solve_triangular(tp_tensor *a, tp_tensor *b, bool upper, bool unit);
/* The x of a x = b. */
tp_tensor *tp_solve(tp_tensor *a, tp_tensor *b);
tp_tensor *tp_inverse(tp_tensor *a);

/* How many orthogonal vectors to give: none, as many as the matrix's shorter side, or whole square matrices. */
typedef enum { TP_NO_VECTORS, TP_REDUCED_VECTORS, TP_ALL_VECTORS } tp_vectors;

/* Each fills `results`, with NULL for vectors that were not asked for. */
/* {q, r} */
tp_status tp_qr(tp_tensor *a, tp_vectors vectors, tp_tensor **results);
/* {values, vectors}, from the lower triangle of `a`. The values rise. */
tp_status tp_eigh(tp_tensor *a, tp_vectors vectors, tp_tensor **results);
/* {u, values, the transpose of v}. The values fall. */
tp_status tp_svd(tp_tensor *a, tp_vectors vectors, tp_tensor **results);
