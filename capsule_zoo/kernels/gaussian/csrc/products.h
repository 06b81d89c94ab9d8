/* Votes, a piece at a time. Both kinds of pose are the one product
 *
 *     vote[r * width + c] = sum_k pose[r * inner + k] * weight[c * by_column + k * by_inner]
 *
 * A vector has one row r. The pose's gradient is the same product with the weight turned. */

typedef struct {
    ptrdiff_t height, width, inner, by_column, by_inner;
} Form;

/* `rows` x `columns` entries from (row, column). They are adjacent: several rows are whole ones. */
typedef struct {
    Form form;
    int rows, columns;
    ptrdiff_t row, column;
} Piece;

#define EACH(n, piece) UNROLL FOR(n, piece.rows * piece.columns)

INLINE Form matrix_form(ptrdiff_t side) { return (Form){side, side, side, 1, side}; }
INLINE Form vector_form(ptrdiff_t out, ptrdiff_t in) { return (Form){1, out, in, in, 1}; }
INLINE Form as_is(Form f) { return f; }
INLINE Form turned(Form f) { return (Form){f.height, f.inner, f.width, f.by_inner, f.by_column}; }
INLINE ptrdiff_t transform_size(const Problem *p) {
    return p->side > 1 ? p->in_dim : p->in_dim * p->out_dim;
}
INLINE ptrdiff_t start_of(Piece piece) { return piece.row * piece.form.width + piece.column; }

#define OVER_ROW_PIECES(form, function, ...)                                                      \
    FOR(row, form.height) {                                                                       \
        ptrdiff_t column = 0;                                                                     \
        for (; column + PIECE <= form.width; column += PIECE)                                     \
            function((Piece){form, 1, PIECE, row, column}, __VA_ARGS__);                          \
        for (; PIECE > 4 && column + 4 <= form.width; column += 4)                                \
            function((Piece){form, 1, 4, row, column}, __VA_ARGS__);                              \
        for (; column < form.width; column++)                                                     \
            function((Piece){form, 1, 1, row, column}, __VA_ARGS__);                              \
    }

/* Call function(piece, ...) on the pieces of a product. The usual sizes get code of their own. */
#define OVER_PIECES(p, turn, function, ...)                                                       \
    if (p->side == 4) {                                                                           \
        for (ptrdiff_t row = 0; row < 4; row += PIECE / 4)                                        \
            function((Piece){turn(matrix_form(4)), PIECE / 4, 4, row, 0}, __VA_ARGS__);           \
    } else if (p->side == 1 && p->in_dim == 8) {                                                  \
        const Form form = turn(vector_form(p->out_dim, 8));                                       \
        OVER_ROW_PIECES(form, function, __VA_ARGS__)                                              \
    } else {                                                                                      \
        const Form form = turn(p->side > 1 ? matrix_form(p->side)                                 \
                                           : vector_form(p->out_dim, p->in_dim));                 \
        OVER_ROW_PIECES(form, function, __VA_ARGS__)                                              \
    }

INLINE void add_product(Piece piece, const vec *pose, const float *weight, vec sum[PIECE]) {
    const Form f = piece.form;
    pose += piece.row * f.inner, weight += piece.column * f.by_column;
    _Pragma("GCC unroll 8") FOR(k, f.inner) {
        UNROLL FOR(r, piece.rows) {
            const vec entry = pose[r * f.inner + k];
            UNROLL FOR(c, piece.columns)
                sum[r * piece.columns + c] += entry * weight[c * f.by_column + k * f.by_inner];
        }
    }
}

/* Add a piece of the vote of `pair`, which is child * parents + parent. */
INLINE void add_vote(Piece piece, const Problem *p, const vec *pose, ptrdiff_t pair,
                     vec sum[PIECE]) {
    const Form f = piece.form;
    add_product(piece, pose, p->weight + pair * f.width * f.inner, sum);
    if (p->shift) EACH(n, piece) sum[n] += p->shift[pair * p->out_dim + start_of(piece) + n];
}

/* Ask for the same piece of a vector's weight, `ahead` pairs on. Matrices stay in the cache. */
INLINE void prefetch_weight(Piece piece, const Problem *p, ptrdiff_t pair, ptrdiff_t ahead) {
    const Form f = piece.form;
    if (f.height > 1) return;
    const uintptr_t at = (uintptr_t)((pair + ahead) * f.width + piece.column) * f.inner * 4;
    for (ptrdiff_t line = 0; line < piece.columns * f.inner * 4; line += 64)
        __builtin_prefetch((const void *)((uintptr_t)p->weight + at + line));
}
