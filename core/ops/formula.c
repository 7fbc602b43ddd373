/* Formulas: arithmetic written as text and carried out by ordinary ops.
 *
 *   sum = product {("+" | "-") product}      product = factor {("*" | "/") factor}
 *   factor = "-" factor | number | letter | name "(" sum {"," sum} ")" | "(" sum ")" */
#include "ops/ops.h"

#include <ctype.h>
#include <locale.h>

static const char LETTERS[] = "abcdyg";
enum { DEEPEST = 64 };

typedef struct {
    const char *text, *at;
    tp_tensor *const *operands;
    int depth;
} Parser;

static tp_tensor *parse_sum(Parser *p);

static size_t name_length(const char *at) { return strspn(at, "abcdefghijklmnopqrstuvwxyz_0123456789"); }

static bool accept(Parser *p, char wanted) {
    p->at += strspn(p->at, " ");
    if (*p->at != wanted) return false;
    p->at++;
    return true;
}

static tp_tensor *stuck(const Parser *p) { return tp_refuse("formula: cannot read \"%s\" at \"%s\"", p->text, p->at); }

static tp_tensor *parse_call(Parser *p, const char *name, size_t length) {
    int op = 0;
    for (; op < TP_OP_COUNT; op++)
        if (!strncmp(tp_op_table[op].info.name, name, length) && !tp_op_table[op].info.name[length]) break;
    if (op == TP_OP_COUNT || !accept(p, '(')) return p->at = name, stuck(p);
    tp_tensor *operands[TP_MAX_ARITY] = {0};
    for (int i = 0; i < tp_op_table[op].info.arity; i++) {
        if (i && !accept(p, ',')) return stuck(p);
        operands[i] = parse_sum(p);
        if (!operands[i]) return NULL;
    }
    return accept(p, ')') ? tp_apply(op, operands[0], operands[1], operands[2], operands[3]) : stuck(p);
}

static tp_tensor *parse_number(Parser *p) {
    static locale_t plain;
    if (!plain) plain = newlocale(LC_ALL_MASK, "C", NULL);
    char *end;
    double value = strtod_l(p->at, &end, plain);
    bool whole = p->at + strspn(p->at, "0123456789") == end && value < 0x1p53;
    p->at = end;
    return whole ? tp_integer((int64_t)value) : tp_scalar(value);
}

static tp_tensor *parse_atom(Parser *p) {
    if (accept(p, '(')) {
        tp_tensor *x = parse_sum(p);
        return !x || accept(p, ')') ? x : stuck(p);
    }
    if (isdigit((unsigned char)*p->at)) return parse_number(p);
    const char *name = p->at, *letter = strchr(LETTERS, *name);
    size_t length = name_length(name);
    if (length == 1 && (!letter || !p->operands[letter - LETTERS])) return stuck(p);
    p->at += length;
    return length == 1 ? p->operands[letter - LETTERS] : parse_call(p, name, length);
}

static tp_tensor *parse_factor(Parser *p) {
    if (++p->depth > DEEPEST) return stuck(p);
    tp_tensor *x = accept(p, '-') ? tp_unary(neg, parse_factor(p)) : parse_atom(p);
    p->depth--;
    return x;
}

static tp_tensor *parse_product(Parser *p) {
    tp_tensor *x = parse_factor(p);
    while (x && (accept(p, '*') || accept(p, '/'))) {
        int op = p->at[-1] == '*' ? TP_OP_mul : TP_OP_div;
        x = tp_apply(op, x, parse_factor(p), NULL, NULL);
    }
    return x;
}

static tp_tensor *parse_sum(Parser *p) {
    tp_tensor *x = parse_product(p);
    while (x && (accept(p, '+') || accept(p, '-'))) {
        int op = p->at[-1] == '+' ? TP_OP_add : TP_OP_sub;
        x = tp_apply(op, x, parse_product(p), NULL, NULL);
    }
    return x;
}

tp_tensor *tp_formula_evaluate(const char *text, tp_tensor *const operands[TP_FORMULA_OPERANDS]) {
    Parser parser = {text, text, operands, 0};
    tp_tensor *x = parse_sum(&parser);
    return !x || accept(&parser, ';') || !*parser.at ? x : stuck(&parser);
}

unsigned tp_formula_operands(const char *text) {
    unsigned used = 0;
    while (*text && *text != ';') {
        size_t length = name_length(text);
        const char *letter = length == 1 ? strchr(LETTERS, *text) : NULL;
        if (letter) used |= 1U << (letter - LETTERS);
        text += length ? length : 1;
    }
    return used;
}

tp_tensor *tp_formula(const char *text, tp_tensor *a, tp_tensor *b, tp_tensor *c, tp_tensor *d) {
    tp_tensor *operands[TP_FORMULA_OPERANDS] = {a, b, c, d};
    unsigned used = tp_formula_operands(text);
    for (int i = 0; i < TP_MAX_ARITY; i++)
        if (used >> i & 1 && !operands[i]) return NULL;
    size_t scope = tp_scope_begin();
    tp_fuse_begin();
    return tp_fuse_leave(scope, tp_formula_evaluate(text, operands));
}
