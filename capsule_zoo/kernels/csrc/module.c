/* The Python module: checks the arguments, and lets go of the GIL while routing.c works.
 * It links against neither torch nor OpenMP, so that one build serves every torch. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <string.h>

#include "sweep.h"

/* TARGET_SLOTS in operators.py. */
enum { MAX_PASSES = 4 };

static const Kernels *find_kernels(const char *name) {
#if defined(__x86_64__)
    if (!strcmp(name, "avx512") && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("avx512dq"))
        return &avx512_kernels;
    if (!strcmp(name, "avx2") && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return &avx2_kernels;
#endif
    return strcmp(name, "portable") ? NULL : &portable_kernels;
}

/* ---- Converters for "O&". Each reads one tuple. */

static int refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return 0;
}

static int to_team(PyObject *tuple, Team *team) {
    const char *instruction_set;
    unsigned long long parallel;
    if (!PyArg_ParseTuple(tuple, "snK", &instruction_set, &team->threads, &parallel)) return 0;
    team->parallel = (ParallelRegion)(uintptr_t)parallel;
    team->kernels = find_kernels(instruction_set);
    return (team->kernels && team->threads > 0) || refuse("This processor cannot run the kernels.");
}

static int to_sizes(PyObject *tuple, Problem *p) {
    if (!PyArg_ParseTuple(tuple, "nnnnn", &p->batch, &p->children, &p->parents, &p->out_dim,
                          &p->in_dim))
        return 0;
    return (p->batch > 0 && p->children > 0 && p->parents > 0 && p->out_dim > 0 && p->in_dim > 0) ||
           refuse("The sweep's sizes must be positive.");
}

static int to_curve(PyObject *tuple, Curve *curve) {
    int shape;
    if (!PyArg_ParseTuple(tuple, "if", &shape, &curve->knee)) return 0;
    curve->shape = (Shape)shape;
    return (shape >= RATIONAL && shape <= LINEAR) || refuse("The kernels have no such curve.");
}

static int to_routing(PyObject *tuple, Routing *r) {
    int has_guide;
    if (!PyArg_ParseTuple(tuple, "nfO&O&p", &r->passes, &r->first_coupling, to_curve, &r->squash,
                          to_curve, &r->guide, &has_guide))
        return 0;
    r->has_guide = has_guide;
    return r->passes > 0 || refuse("A routing needs a pass.");
}

/* A contiguous float32 tensor. Not a Python buffer, since exporting one pins a tensor's size. */
typedef struct {
    unsigned long long address;
    Py_ssize_t count;
} Array;

#define FIELDS(array) &array.address, &array.count

/* ---- Checking. Counts are doubles, so that a product of absurd sizes cannot wrap round. */

static float *checked(Array array, double count, bool *valid) {
    *valid = *valid && array.count == count;
    return array.count ? (float *)(uintptr_t)array.address : NULL;
}

static float *optional(Array array, double count, bool *valid) {
    return array.count ? checked(array, count, valid) : NULL;
}

static double n_parents(const Problem *p) { return (double)p->batch * p->parents; }
static double n_sums(const Problem *p) { return n_parents(p) * p->out_dim; }
static double n_poses(const Problem *p) { return (double)p->batch * p->children * p->in_dim; }
static double n_rows(const Problem *p) { return (double)p->parents * p->out_dim; }
static double n_weight(const Problem *p) { return n_rows(p) * p->children * p->in_dim; }

/* What every call on a Problem starts with. */
typedef struct {
    Team team;
    Problem problem;
    int normaliser, votes_filled;
    Array votes, poses, weight;
} Common;

#define COMMON_FORMAT "O&O&ip(Kn)(Kn)(Kn)"
#define COMMON(c)                                                                                 \
    to_team, &c.team, to_sizes, &c.problem, &c.normaliser, &c.votes_filled, FIELDS(c.votes),      \
        FIELDS(c.poses), FIELDS(c.weight)

static bool fill_problem(Common *c) {
    Problem *p = &c->problem;
    bool valid = c->normaliser >= SOFTMAX && c->normaliser <= MAX_MIN;
    p->normaliser = (Normaliser)c->normaliser, p->votes_filled = c->votes_filled;
    p->votes = checked(c->votes, c->team.kernels->keeps_votes(p) * n_sums(p) * p->children, &valid);
    p->poses = checked(c->poses, n_poses(p), &valid);
    p->weight = checked(c->weight, n_weight(p), &valid);
    return valid;
}

/* Return None once `work`, which says whether it had the memory, has run without the GIL. */
#define FINISH(valid, work)                                                                       \
    if (!(valid)) return PyErr_Format(PyExc_ValueError, "The arrays do not match their sizes.");  \
    bool done;                                                                                    \
    Py_BEGIN_ALLOW_THREADS                                                                        \
    done = (work);                                                                                \
    Py_END_ALLOW_THREADS                                                                          \
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory()

/* ---- The functions. */

static PyObject *one_pass(PyObject *args, bool summing) {
    Common c = {0};
    Problem *p = &c.problem;
    Array operand, first, second = {0}, kept[MAX_PASSES];
    if (!PyArg_ParseTuple(args, COMMON_FORMAT "n(Kn)(Kn)(Kn)(Kn)(Kn)(Kn)|(Kn)", COMMON(c),
                          &p->operands, FIELDS(kept[0]), FIELDS(kept[1]), FIELDS(kept[2]),
                          FIELDS(kept[3]), FIELDS(operand), FIELDS(first), FIELDS(second)))
        return NULL;
    bool valid = fill_problem(&c) && (!summing || p->operands <= 2);
    p->operand = checked(operand, p->operands * n_sums(p), &valid);
    float *coefficients[MAX_PASSES];
    if (kept[0].count) {
        p->coefficients = coefficients;
        valid = valid && p->operands >= 2 && p->operands / 2 <= MAX_PASSES;
        for (int pass = 0; valid && pass < p->operands / 2; pass++) {
            valid = kept[pass].address % 64 == 0;
            coefficients[pass] = checked(kept[pass], c.team.kernels->coefficients_size(p), &valid);
        }
    }
    float *out = checked(first, summing ? n_sums(p) : n_poses(p), &valid);
    float *d_weight = checked(second, summing ? 0 : n_weight(p), &valid);
    FINISH(valid, summing ? run_sum_votes(&c.team, p, out) : run_gradients(&c.team, p, out, d_weight));
}

static PyObject *py_sum_votes(PyObject *module, PyObject *args) { return one_pass(args, true); }
static PyObject *py_gradients(PyObject *module, PyObject *args) { return one_pass(args, false); }

static PyObject *py_route(PyObject *module, PyObject *args) {
    Common c = {0};
    const Problem *p = &c.problem;
    Routing r;
    Array totals, bias, parents, lengths;
    if (!PyArg_ParseTuple(args, COMMON_FORMAT "O&(Kn)(Kn)(Kn)(Kn)", COMMON(c), to_routing, &r,
                          FIELDS(totals), FIELDS(bias), FIELDS(parents), FIELDS(lengths)))
        return NULL;
    bool valid = fill_problem(&c);
    r.totals = checked(totals, r.passes * n_sums(p), &valid);
    r.bias = optional(bias, n_rows(p), &valid);
    float *to_parents = checked(parents, n_sums(p), &valid);
    float *to_lengths = checked(lengths, n_parents(p), &valid);
    FINISH(valid, route(&c.team, *p, &r, to_parents, to_lengths));
}

static PyObject *py_route_backward(PyObject *module, PyObject *args) {
    Common c = {0};
    const Problem *p = &c.problem;
    Routing r = {0};
    RoutingGradients g;
    Array totals, kept, d_parents, d_lengths, d_poses, d_weight, d_bias;
    if (!PyArg_ParseTuple(args, COMMON_FORMAT "O&n(Kn)(Kn)(Kn)(Kn)(Kn)(Kn)(Kn)", COMMON(c),
                          to_routing, &r, &g.slab, FIELDS(totals), FIELDS(kept), FIELDS(d_parents),
                          FIELDS(d_lengths), FIELDS(d_poses), FIELDS(d_weight), FIELDS(d_bias)))
        return NULL;
    bool valid = fill_problem(&c) && g.slab > 0 && kept.address % 64 == 0 &&
                 (p->votes ? g.slab == p->batch : g.slab <= p->batch);
    Problem slab = *p;
    slab.batch = g.slab;
    const double each = valid ? c.team.kernels->coefficients_size(&slab) : 0;
    g.coefficients = checked(kept, (r.passes - 1) * each, &valid);
    r.totals = checked(totals, r.passes * n_sums(p), &valid);
    g.d_parents = checked(d_parents, n_sums(p), &valid);
    g.d_lengths = optional(d_lengths, n_parents(p), &valid);
    g.d_poses = checked(d_poses, n_poses(p), &valid);
    g.d_weight = checked(d_weight, n_weight(p), &valid);
    g.d_bias = optional(d_bias, n_rows(p), &valid);
    FINISH(valid, route_backward(&c.team, *p, &r, &g));
}

static PyObject *py_squash(PyObject *module, PyObject *args) {
    Team team;
    Squashing s;
    Array inputs, poses, lengths, d_inputs;
    if (!PyArg_ParseTuple(args, "O&O&n(Kn)(Kn)(Kn)(Kn)", to_team, &team, to_curve, &s.curve, &s.dim,
                          FIELDS(inputs), FIELDS(poses), FIELDS(lengths), FIELDS(d_inputs)))
        return NULL;
    bool valid = s.dim > 0;
    s.count = valid ? inputs.count / s.dim : 0;
    s.inputs = checked(inputs, s.count * s.dim, &valid);
    /* With d_inputs, the other two arrays are the gradients of the results. */
    s.d_inputs = optional(d_inputs, inputs.count, &valid);
    s.d_poses = s.poses = checked(poses, inputs.count, &valid);
    s.d_lengths = s.lengths = optional(lengths, s.count, &valid);
    FINISH(valid, (run_squash(&team, &s), true));
}

static PyObject *py_supports(PyObject *module, PyObject *args) {
    const char *name;
    return PyArg_ParseTuple(args, "s", &name) ? PyBool_FromLong(find_kernels(name) != NULL) : NULL;
}

static PyObject *py_keeps(PyObject *module, PyObject *args) {
    Team team;
    Problem p = {0};
    if (!PyArg_ParseTuple(args, "O&O&", to_team, &team, to_sizes, &p)) return NULL;
    const Py_ssize_t size = team.kernels->coefficients_size(&p);
    return Py_BuildValue("in", team.kernels->keeps_votes(&p), size);
}

#define METHOD(name) {#name, py_##name, METH_VARARGS, "See sweep.h, and native.py for the arguments."}

static PyMethodDef methods[] = {
    METHOD(sum_votes), METHOD(gradients), METHOD(route), METHOD(route_backward), METHOD(squash),
    {"keeps", py_keeps, METH_VARARGS, "Return keeps_votes and coefficients_size of sweep.h."},
    {"supports", py_supports, METH_VARARGS, "Say whether this processor has an instruction set."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
